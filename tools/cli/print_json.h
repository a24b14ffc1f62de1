#pragma once

#include <google/protobuf/util/json_util.h>

#include <ostream>

#include "absl/status/status.h"

namespace sparch::cli {

// One line, with every field under its own name.
inline absl::Status PrintJson(const google::protobuf::Message& message, std::ostream& out) {
  google::protobuf::util::JsonPrintOptions options;
  options.always_print_primitive_fields = true;
  options.preserve_proto_field_names = true;
  std::string text;
  const auto status = google::protobuf::util::MessageToJsonString(message, &text, options);
  if (!status.ok()) return absl::InternalError(status.ToString());
  out << text << '\n';
  return absl::OkStatus();
}

}  // namespace sparch::cli
