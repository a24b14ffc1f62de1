// The subcommands of `sparch`. Each prints its result to `out`.
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "tools/score/options.h"

namespace sparch::cli {

// A model on a running server.
struct Remote {
  std::string target = "127.0.0.1:8001";
  std::string model;
  int64_t version = 0;
  double timeout_seconds = 30;
  // As in client::Tls. Any of them turns it on.
  bool tls = false;
  std::string tls_ca;
  std::string tls_certificate;
  std::string tls_key;
  std::string tls_server_name;
};

// These go to every target.
struct AdminOptions {
  Remote remote;
  std::string token_file;
  bool ready = false;  // a server that is not is an error
  bool json = false;
};
absl::Status ShowStatus(const AdminOptions& options, std::ostream& out);
absl::Status Load(const AdminOptions& options, std::ostream& out);
absl::Status Unload(const AdminOptions& options, std::ostream& out);

struct PredictOptions {
  Remote remote;
  std::string file;
  std::vector<std::string> outputs;
  std::vector<std::string> groups;  // NAME=KEY,KEY
  std::string output_type = "fp32";
  int32_t top_k = 0;
  std::string top_k_output;
  bool summary = false;
};
absl::Status Predict(const PredictOptions& options, std::ostream& out);

struct ScoreOptions {
  Remote remote{.timeout_seconds = 300};
  std::string folder;  // instead of `remote`
  score::Options job;  // but for these
  std::string shard = "0/1";
  std::string delimiter;
  std::string ids = "decimal";
  int threads = 0;
};
// It reports on standard error.
absl::Status Score(const ScoreOptions& flags, std::ostream& out);

struct InspectOptions {
  std::string folder;  // if empty, `remote`; and if that names no model, all of the server's
  Remote remote;
  bool json = false;
};
absl::Status Inspect(const InspectOptions& options, std::ostream& out);

struct VerifyOptions {
  std::string folder;
};
absl::Status Verify(const VerifyOptions& options, std::ostream& out);

struct QuantizeOptions {
  std::string source;
  std::string folder;
  std::string format = "int8";
  std::vector<std::string> tables;  // if empty, every float table
};
absl::Status Quantize(const QuantizeOptions& options, std::ostream& out);

struct PlanOptions {
  std::string folder;
  std::vector<size_t> gpu_memory;
  size_t ram = 0;  // 0 is this machine's
  bool json = false;
};
// It prints the plan even if the model does not fit, which is an error.
absl::Status ShowPlan(const PlanOptions& options, std::ostream& out);

struct ImportOptions {
  std::string source;
  std::string folder;
  std::vector<std::string> tables;  // besides those that the config places in a store
  std::string redis;                // HOST:PORT,...
  bool refill = false;
};
// It reports its progress on standard error.
absl::Status Import(const ImportOptions& options, std::ostream& out);

struct RowsOptions {
  std::string folder;
  std::string table;
  std::vector<int64_t> ids;
  std::string part = "weights";  // or "state"
  bool hex = false;
};
absl::Status Rows(const RowsOptions& options, std::ostream& out);

struct PublishOptions {
  std::string folder;
  std::string file;
  bool rebase = false;
};
absl::Status Publish(const PublishOptions& options, std::ostream& out);

struct SnapshotOptions {
  std::string source;
  std::string folder;
  std::optional<int64_t> last;  // of the updates to fold in
};
absl::Status Snapshot(const SnapshotOptions& options, std::ostream& out);

struct BenchOptions {
  Remote remote;
  // One JSON request, or one on each line. If empty, requests are made up with these sizes.
  std::string file;
  size_t candidates = 256;
  size_t request_length = 50;
  size_t candidate_length = 4;

  bool batch = false;
  double seconds = 10;
  int concurrency = 0;          // 0 chooses
  double rate = 0;              // 0 is a closed loop
  double p99_milliseconds = 0;  // if not 0, search for the highest rate within it
  bool json = false;
};
absl::Status Bench(const BenchOptions& options, std::ostream& out);

struct SynthOptions {
  std::string workload;
  std::string folder;
  double scale = 1;
  uint64_t seed = 1;
  int32_t candidates = -1;  // in the example request; negative means the workload's usual count
};
absl::Status Synth(const SynthOptions& options, std::ostream& out);

}  // namespace sparch::cli
