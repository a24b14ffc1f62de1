// sparch: the command line.
#include <CLI/CLI.hpp>
#include <iostream>

#include "base/text.h"
#include "sparse_arch/version.h"
#include "tools/cli/commands.h"
#include "tools/model/workload.h"
#include "tools/score/parquet.h"

namespace sparch::cli {
namespace {

// Adds a subcommand that runs `command` and leaves its outcome in `status`.
template <typename Options>
std::pair<CLI::App&, Options&> AddCommand(CLI::App& app, const char* name, const char* help,
                                          absl::Status (*command)(const Options&, std::ostream&),
                                          absl::Status& status) {
  const auto options = std::make_shared<Options>();
  CLI::App& subcommand = *app.add_subcommand(name, help);
  subcommand.callback([=, &status] { status = command(*options, std::cout); });
  return {subcommand, *options};
}

void AddRemoteFlags(CLI::App& app, Remote& remote) {
  app.add_option("--target", remote.target,
                 "HOST:PORT or unix:PATH; several, with commas, are tried in turn")
      ->capture_default_str();
  app.add_option("--model", remote.model, "The model's name");
  app.add_option("--model-version", remote.version, "The model's version; by default the newest");
  app.add_option("--timeout", remote.timeout_seconds, "Seconds to wait for the server")
      ->check(CLI::Range(0.001, 1e6).description(""))
      ->capture_default_str();
  app.add_flag("--tls", remote.tls, "Use TLS, trusting the system's CAs");
  app.add_option("--tls-ca", remote.tls_ca, "Use TLS, trusting this CA")->type_name("PEM");
  app.add_option("--tls-cert", remote.tls_certificate, "This client's certificate")
      ->type_name("PEM");
  app.add_option("--tls-key", remote.tls_key, "Its private key")->type_name("PEM");
  app.add_option("--tls-server-name", remote.tls_server_name,
                 "The name in the server's certificate, if it is not the target's host");
}

void AddAdmin(CLI::App& parent, absl::Status& status) {
  for (const auto& [name, help, command] :
       {std::tuple("status", "Show the state of a server's models and versions", &ShowStatus),
        {"load", "Have a server load a model, or one version, now", &Load},
        {"unload", "Have a server unload a model, or one version", &Unload}}) {
    auto [app, options] = AddCommand(parent, name, help, command, status);
    if (command != &ShowStatus) options.remote.timeout_seconds = 3600;
    AddRemoteFlags(app, options.remote);
    app.get_option("--target")
        ->description("HOST:PORT or unix:PATH; several, with commas, all get the call");
    app.add_flag("--json", options.json, "Print one line of JSON per server");
    app.footer(Cat("Example: sparch ", name, " --target 127.0.0.1:8001 --model ranker"));
    if (command == &ShowStatus) {
      app.add_flag("--ready", options.ready,
                   "Fail unless every server is ready, and serves any --model");
      app.get_option("--model-version")->description("Show only this version");
      continue;
    }
    app.get_option("--model")->required();
    app.get_option("--model-version")->description("By default the whole model");
    app.add_option("--token-file", options.token_file, "Holds the server's admin token")
        ->type_name("FILE");
  }
}

void AddPredict(CLI::App& parent, absl::Status& status) {
  auto [app, options] =
      AddCommand(parent, "predict", "Send one JSON request and print the reply", Predict, status);
  app.footer("Example: sparch predict --target 127.0.0.1:8001 --model ranker request.json");
  app.add_option("FILE", options.file, "The request; - is standard input")->required();
  AddRemoteFlags(app, options.remote);
  app.get_option("--model")->required();
  app.add_option("--output", options.outputs,
                 "A head's output, a group or a key to return; repeatable")
      ->allow_extra_args(false);
  app.add_option("--group", options.groups, "Your own group, as NAME=KEY,KEY; repeatable")
      ->allow_extra_args(false);
  app.add_option("--output-type", options.output_type, "The outputs' precision")
      ->check(CLI::IsMember({"fp32", "fp16", "bf16"}))
      ->capture_default_str();
  CLI::Option* top =
      app.add_option("--top-k", options.top_k, "Return only each request's best candidates")
          ->check(CLI::Range(1, INT32_MAX).description(""));
  app.add_option("--top-k-output", options.top_k_output, "That ranks them; by default the first")
      ->needs(top);
  app.add_flag("--summary", options.summary, "Print shapes and first values instead of JSON");
}

void AddScore(CLI::App& parent, absl::Status& status) {
  auto [app, options] =
      AddCommand(parent, "score", "Score the rows of files into a file", Score, status);
  app.footer(
      "Example: sparch score rows.parquet --output scores.parquet --model-dir ranker --keep id");
  score::Options& job = options.job;
  app.add_option("INPUT", job.inputs,
                 "Parquet, CSV, TSV or JSON Lines, perhaps gzipped; - is standard input")
      ->required();
  app.add_option("--output", job.output, "Ends in .parquet, .jsonl, .csv or .tsv")
      ->required()
      ->type_name("FILE");
  AddRemoteFlags(app, options.remote);
  app.get_option("--timeout")->description("Seconds to wait for a server that is down or busy");
  app.add_option("--model-dir", options.folder, "A model folder to run here, with no server")
      ->excludes("--target", "--model", "--model-version")
      ->type_name("DIR");
  for (CLI::Option* list :
       {app.add_option("--outputs", job.outputs,
                       "The model's outputs to write, with commas; by default its own"),
        app.add_option("--keep", job.keep, "Input columns to copy to the output, with commas"),
        app.add_option("--column", job.columns,
                       "FEATURE=COLUMN, or =COLUMN,COLUMN,... or =I1..I13; repeatable")}) {
    list->allow_extra_args(false);
  }
  app.add_option("--columns", job.header,
                 "The columns' names, with commas, for a file with no header");
  app.add_option("--delimiter", options.delimiter,
                 "Between cells, if not a tab, comma, semicolon or bar");
  app.add_option("--list-separator", job.syntax.list_separator,
                 "Between the items of a list in a cell");
  app.add_option("--ids", options.ids, "How ids are written")
      ->check(CLI::IsMember({"decimal", "hex"}))
      ->capture_default_str();
  app.add_flag("--decimal-comma", job.syntax.decimal_comma, "Numbers are written as 0,5");
  app.add_option("--bad-rows", job.bad_rows, "Set bad rows aside here, instead of stopping")
      ->type_name("FILE");
  app.add_option("--shard", options.shard, "Do only part I of N, from 0")->type_name("I/N");
  app.add_option("--threads", options.threads,
                 "By default the cores, or with a server 8 calls in flight")
      ->check(CLI::Range(1, 1024).description(""));
}

void AddInspect(CLI::App& parent, absl::Status& status) {
  auto [app, options] = AddCommand(
      parent, "inspect", "Show a model's tables, features, outputs and columns", Inspect, status);
  app.footer("Example: sparch inspect models/ranker/1");
  AddRemoteFlags(app, options.remote);
  app.add_option("DIR", options.folder, "A model folder; without one, the server is asked")
      ->excludes("--target", "--model", "--model-version");
  app.add_flag("--json", options.json, "Print one line of JSON per model");
}

void AddVerify(CLI::App& parent, absl::Status& status) {
  auto [app, options] = AddCommand(
      parent, "verify", "Check a model's checksums and replay its golden requests", Verify, status);
  app.footer("Example: sparch verify models/ranker/1");
  app.add_option("DIR", options.folder, "A model folder")->required();
}

void AddQuantize(CLI::App& parent, absl::Status& status) {
  auto [app, options] = AddCommand(
      parent, "quantize", "Copy a model with its float tables in another format", Quantize, status);
  app.footer("Example: sparch quantize ranker ranker-int8 --format int8");
  app.add_option("SOURCE", options.source, "A model folder")->required();
  app.add_option("DIR", options.folder, "The folder to create")->required();
  app.add_option("--format", options.format, "The new format")
      ->check(
          CLI::IsMember({"int8", "int4", "int2", "fp8", "fp16", "bf16", "fp32"}, CLI::ignore_case))
      ->capture_default_str();
  app.add_option("--table", options.tables, "A table to convert; repeatable; by default all")
      ->allow_extra_args(false);
}

void AddPlan(CLI::App& parent, absl::Status& status) {
  auto [app, options] =
      AddCommand(parent, "plan", "Show where a model's tables would live, and what they take",
                 ShowPlan, status);
  app.footer("Example: sparch plan ranker --gpu-memory 80GiB --gpu-memory 80GiB --ram 500GiB");
  app.add_option("DIR", options.folder, "A model folder")->required();
  for (CLI::Option* size :
       {app.add_option("--gpu-memory", options.gpu_memory, "What a GPU has free; once for each"),
        app.add_option("--ram", options.ram, "The server's --memory-budget; by default as here")}) {
    size->transform(CLI::AsSizeValue(false).description(""))
        ->check(CLI::Range(size_t{1}, SIZE_MAX / 8).description(""))
        ->allow_extra_args(false)
        ->type_name("SIZE");
  }
  app.add_flag("--json", options.json, "Print JSON");
}

void AddImport(CLI::App& parent, absl::Status& status) {
  auto [app, options] = AddCommand(
      parent, "import", "Copy a model, with some tables put on SSD or in Redis", Import, status);
  app.footer(
      "If it is interrupted, the same command carries on.\n"
      "Example: sparch import ranker models/ranker/1 --table items");
  app.add_option("SOURCE", options.source, "A model folder")->required();
  app.add_option("DIR", options.folder, "The folder to create")->required();
  app.add_option("--table", options.tables,
                 "Besides those that the config places there; repeatable")
      ->allow_extra_args(false);
  app.add_option("--redis", options.redis,
                 "Some of the cluster's nodes; without it, --table means SSD")
      ->check([](const std::string& nodes) { return nodes.empty() ? "it names no node" : ""; })
      ->type_name("HOST:PORT,...");
  app.add_flag("--refill", options.refill, "DIR exists; only put back the rows that Redis has lost")
      ->needs("--redis");
}

void AddRows(CLI::App& parent, absl::Status& status) {
  auto [app, options] =
      AddCommand(parent, "rows", "Print some of a table's rows as JSON Lines, wherever it lives",
                 Rows, status);
  app.footer("Example: sparch rows ranker --table items --part state 3 17");
  app.add_option("DIR", options.folder, "A model folder")->required();
  app.add_option("ID", options.ids, "As in requests")->required();
  app.add_option("--table", options.table, "The table's name")->required();
  app.add_option("--part", options.part, "The weights, or the optimizer's state")
      ->check(CLI::IsMember({"weights", "state"}))
      ->capture_default_str();
  app.add_flag("--hex", options.hex, "Print the stored bytes instead of values");
}

void AddUpdate(CLI::App& parent, absl::Status& status) {
  auto [app, options] = AddCommand(
      parent, "update", "Check an update, and publish it as a model's next", Publish, status);
  app.footer("Example: sparch update models/ranker/1 delta.safetensors");
  app.add_option("DIR", options.folder, "A model folder")->required();
  app.add_option("FILE", options.file, "Safetensors, with <table>.ids and <table>.rows")
      ->required();
  app.add_flag("--rebase", options.rebase,
               "Take it even if it was made for another base, as after a snapshot");
}

void AddSnapshot(CLI::App& parent, absl::Status& status) {
  auto [app, options] = AddCommand(
      parent, "snapshot", "Fold a model and its updates into a new version", Snapshot, status);
  app.footer("Example: sparch snapshot models/ranker/1 models/ranker/2");
  app.add_option("SOURCE", options.source, "A model folder")->required();
  app.add_option("DIR", options.folder, "The folder to create")->required();
  app.add_option("--up-to", options.last, "The last update to fold in; by default all")
      ->check(CLI::Range(int64_t{0}, INT64_MAX).description(""));
}

void AddBench(CLI::App& parent, absl::Status& status) {
  auto [app, options] = AddCommand(
      parent, "bench", "Put load on a server, and report latency and errors", Bench, status);
  app.footer("Example: sparch bench --target 127.0.0.1:8001 --model ranker --p99 10");
  AddRemoteFlags(app, options.remote);
  app.get_option("--model")->required();
  CLI::Option* file =
      app.add_option("--requests", options.file, "A JSON request, or one on each line, to replay");
  const auto within = [](auto least, auto most) { return CLI::Range(least, most).description(""); };
  for (CLI::Option* size :
       {app.add_option("--candidates", options.candidates, "In a made-up request"),
        app.add_option("--request-length", options.request_length, "Ids per request-only bag"),
        app.add_option("--candidate-length", options.candidate_length, "Ids per candidate bag")}) {
    size->check(within(0, 1'000'000))->excludes(file)->capture_default_str();
  }
  app.add_option("--seconds", options.seconds, "Of each run")
      ->check(within(0.01, 3600.0))
      ->capture_default_str();
  app.add_option("--concurrency", options.concurrency,
                 "Calls in flight at most; 1, or 32 with a rate")
      ->check(within(1, 1024));
  app.add_option("--rate", options.rate, "Poisson arrivals a second, instead of a closed loop")
      ->check(within(0.01, 1e6));
  app.add_option("--p99", options.p99_milliseconds,
                 "Search for the highest rate within this many ms")
      ->check(within(0.001, 1e6))
      ->excludes("--rate");
  app.add_flag("--batch", options.batch, "Send at batch priority");
  app.add_flag("--json", options.json, "Print JSON");
}

void AddSynth(CLI::App& parent, absl::Status& status) {
  auto [app, options] = AddCommand(
      parent, "synth", "Write a model with random rows, and a request for it", Synth, status);
  app.footer("Example: sparch synth ranking demo --scale 0.02");
  app.add_option("WORKLOAD", options.workload, "Its shape")
      ->required()
      ->check(CLI::IsMember(WorkloadNames()));
  app.add_option("DIR", options.folder, "The folder to create")->required();
  app.add_option("--scale", options.scale, "Multiplies every table's rows")->capture_default_str();
  app.add_option("--seed", options.seed, "Decides the rows and the request")->capture_default_str();
  app.add_option("--candidates", options.candidates, "In the request; by default the workload's")
      ->check(CLI::Range(0, 100'000).description(""));
}

int Main(int argc, char** argv) {
  CLI::App app("Calls sparch servers, and works with model folders.", "sparch");
  app.set_version_flag("--version", Version(score::ArrowLibrary()));
  app.footer("Example: sparch predict --help");
  app.require_subcommand(1);
  absl::Status status;
  AddPredict(app, status);
  AddScore(app, status);
  AddInspect(app, status);
  AddAdmin(app, status);
  AddVerify(app, status);
  AddQuantize(app, status);
  AddPlan(app, status);
  AddImport(app, status);
  AddRows(app, status);
  AddUpdate(app, status);
  AddSnapshot(app, status);
  AddBench(app, status);
  AddSynth(app, status);
  CLI11_PARSE(app, argc, argv);

  if (!std::cout.flush()) status.Update(absl::DataLossError("cannot write to standard output"));
  if (status.ok()) return 0;
  std::cerr << "sparch: " << Escape(std::string(status.message())) << '\n';
  return 1;
}

}  // namespace
}  // namespace sparch::cli

int main(int argc, char** argv) try {
  return sparch::cli::Main(argc, argv);
} catch (const std::exception& error) {
  std::cerr << "sparch: " << error.what() << '\n';
  return 1;
}
