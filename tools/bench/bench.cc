#include <unistd.h>

#include <cstdio>
#include <optional>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "sparch/tune_malloc.h"
#include "tools/bench/bench.h"
#include "tools/bench/load_run.h"
#include "tools/common/text_table.h"

namespace sparch::tools {
namespace {

// An open loop needs spare callers, or it cannot send while calls are slow.
constexpr int kOpenLoopConcurrency = 32;

void ShowProgress(double seconds, uint64_t calls) {
  if (isatty(STDERR_FILENO) != 0) absl::FPrintF(stderr, "%5.0f s %9d calls\r", seconds, calls);
}

void PrintJson(const std::vector<LoadReport>& runs, std::optional<double> best, std::ostream& out) {
  const auto error = [](std::string* text, const auto& entry) {
    *text += Cat("\"", entry.first, "\": ", entry.second);
  };
  const auto run = [&](std::string* text, const LoadReport& report) {
    *text += Cat(R"({"offered_rate": )", report.shape.rate > 0 ? Cat(report.shape.rate) : "null",
                 R"(, "concurrency": )", report.shape.concurrency, R"(, "seconds": )",
                 report.seconds, R"(, "succeeded": )", report.milliseconds.size(),
                 R"(, "per_second": )", report.PerSecond(), R"(, "milliseconds": {"p50": )",
                 report.Percentile(50), R"(, "p90": )", report.Percentile(90), R"(, "p99": )",
                 report.Percentile(99), R"(, "max": )", report.Percentile(100), R"(}, "errors": {)",
                 absl::StrJoin(report.errors, ", ", error), "}}");
  };
  out << R"({"runs": [)" << absl::StrJoin(runs, ", ", run) << "]";
  if (best) out << R"(, "highest_rate": )" << *best;
  out << "}\n";
}

void PrintText(const std::vector<LoadReport>& runs, std::optional<double> best, std::ostream& out) {
  TextTable table({"OFFERED/S", "SUCCEEDED/S", "P50 MS", "P90 MS", "P99 MS", "MAX MS", "ERRORS"});
  for (const LoadReport& report : runs) {
    const auto at = [&](double percent) {
      return absl::StrFormat("%.2f", report.Percentile(percent));
    };
    table.Add({report.shape.rate > 0 ? absl::StrFormat("%.1f", report.shape.rate)
                                     : Cat(report.shape.concurrency, " in flight"),
               absl::StrFormat("%.1f", report.PerSecond()), at(50), at(90), at(99), at(100),
               report.errors.empty()
                   ? "none"
                   : absl::StrJoin(report.errors, ", ", absl::PairFormatter(" "))});
  }
  table.Print(out);
  if (best) out << absl::StrFormat("\nhighest rate within the bound: %.1f a second\n", *best);
}

}  // namespace

absl::Status Bench(const BenchOptions& options, std::ostream& out) {
  KeepFreedMemory();
  const auto model =
      options.remote.Connect().GetModelMetadata(options.remote.model, options.remote.version);
  if (!model.ok()) return model.status();
  const auto requests = MakeBenchRequests(options, *model);
  if (!requests.ok()) return requests.status();
  // Retries are off, because they would hide the server's rejections.
  const client::Client client = options.remote.Connect(/*retries=*/0);
  if (auto status = client.Predict(requests->front()).status(); !status.ok())
    return At(status, "the first request failed");

  const bool open = options.rate > 0 || options.p99_milliseconds > 0;
  const int concurrency =
      options.concurrency > 0 ? options.concurrency : (open ? kOpenLoopConcurrency : 1);
  std::vector<v1::PredictResponse> replies(static_cast<size_t>(concurrency));
  const auto send = [&](size_t caller, uint64_t number) {
    return client.Predict((*requests)[number % requests->size()], replies[caller]);
  };
  std::vector<LoadReport> runs;
  const auto run = [&](double rate) {
    const LoadReport& report =
        runs.emplace_back(RunLoad({options.seconds, concurrency, rate}, send, ShowProgress));
    if (!report.first_error.empty())
      absl::FPrintF(stderr, "first error: %s\n", Escape(report.first_error));
    return report;
  };
  std::optional<double> best;
  if (options.p99_milliseconds > 0) {
    best = SearchRate(options.p99_milliseconds, run);
  } else {
    run(options.rate);
  }
  const auto print = options.json ? PrintJson : PrintText;
  print(runs, best, out);
  return absl::OkStatus();
}

}  // namespace sparch::tools
