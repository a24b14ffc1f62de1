#include "base/text.h"

#include <gtest/gtest.h>

#include "base/json.h"

namespace sparch {
namespace {

TEST(Quote, KeepsTextAndDefusesTheRest) {
  EXPECT_EQ(Quote("größe 大 😀"), "\"größe 大 😀\"");
  EXPECT_EQ(Quote("a\"b\\\n\x1b[0m"), R"("a\"b\\\x0a\x1b[0m")");
  EXPECT_EQ(Quote("\xC2\x9B \xED\xA0\x80 \xC0\x80 \xE5\xA4"),
            R"("\xc2\x9b \xed\xa0\x80 \xc0\x80 \xe5\xa4")");
  EXPECT_EQ(Quote(std::string(1 << 20, 'x')), '"' + std::string(299, 'x') + "\"...");
}

TEST(IsUtf8, AllowsControlCharactersButNoMalformedOnes) {
  for (const char* text : {"", "a\n", "\xC2\x9B", "\u00A0\U0010FFFF"}) EXPECT_TRUE(IsUtf8(text));
  for (const char* text : {"\xE9", "\xC0\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80", "a\xE5\xA4"})
    EXPECT_FALSE(IsUtf8(text)) << Escape(text);
  EXPECT_TRUE(IsPrintable("\u00A0\U0010FFFF"));
  EXPECT_FALSE(IsPrintable("\xC2\x9F"));
}

TEST(JsonString, EscapesWhatJsonRequires) {
  EXPECT_EQ(JsonString("plain"), R"("plain")");
  EXPECT_EQ(JsonString("é\"\\\n\x01"), R"("é\"\\\n\u0001")");
  EXPECT_EQ(JsonString("é\xFF", /*ascii_only=*/true), R"("\u00e9\ufffd")");
}

TEST(FormatBytes, PicksTheUnit) {
  EXPECT_EQ(FormatBytes(1023), "1023 B");
  EXPECT_EQ(FormatBytes(3 << 19), "1.5 MiB");
  EXPECT_EQ(FormatBytes(UINT64_MAX), "16.0 EiB");
}

TEST(OverLimit, NeverShowsTwoEqualSizes) {
  EXPECT_EQ(OverLimit(3 << 19, 1 << 20), "1.5 MiB, over the limit of 1.0 MiB");
  EXPECT_EQ(OverLimit((1 << 20) + 1, 1 << 20), "1048577 B, over the limit of 1048576 B");
}

}  // namespace
}  // namespace sparch
