#include "tools/cli/json_syntax.h"

#include <nlohmann/json.hpp>

#include "base/text.h"

namespace sparch::cli {
namespace {

using Json = nlohmann::json;

// Keeps nothing but the first error.
class ErrorFinder final : public Json::json_sax_t {
 public:
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_object(size_t /*size*/) override { return true; }
  bool key(string_t& /*value*/) override { return true; }
  bool end_object() override { return true; }
  bool start_array(size_t /*size*/) override { return true; }
  bool end_array() override { return true; }

  // Integers come here if they overflow.
  bool number_float(number_float_t /*value*/, const string_t& text) override {
    if (text.find_first_of(".eE") != std::string::npos) return true;
    error = Cat("the integer ", Quote(text), " does not fit 64 bits");
    return false;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& exception) override {
    std::string_view what = exception.what();
    what.remove_prefix(what.find("] ") + 2);  // the exception's class
    error = Escape(what.substr(0, 300));
    if (what.ends_with("expected end of input")) *error += "; several requests go in one list";
    return false;
  }

  std::optional<std::string> error;
};

}  // namespace

std::optional<std::string> ExplainJsonSyntax(const std::string& text) {
  if (text.find_first_not_of(" \t\r\n") == std::string::npos) return "it is empty";
  ErrorFinder finder;
  Json::sax_parse(text, &finder);
  return finder.error;
}

}  // namespace sparch::cli
