// Uses all that the headers of release 0.1.0 declare. It is frozen: if it breaks, mend sparch.
//
//   program engine FOLDER   FOLDER is the model that test_program.py writes. It gets an update.
//   program head FOLDER     FOLDER is tests/fixtures/format-1/head.
//   program client TARGET   The server has the first model, as "model".
#include <cstring>
#include <limits>

#include "base/tune_malloc.h"
#include "checks.h"
#include "client/client.h"
#include "client/request_builder.h"
#include "client/tensors.h"
#include "sparse_arch/engine.h"
#include "sparse_arch/executors/cpu_executor.h"
#include "sparse_arch/executors/cuda/cuda_executor.h"
#include "sparse_arch/files/model_folder.h"
#include "sparse_arch/golden/golden.h"
#include "sparse_arch/memory/buffer_pool.h"
#include "sparse_arch/plan/schema.h"
#include "sparse_arch/updates/update_log.h"

using namespace sparch;
using std::byte, std::optional, std::shared_ptr, std::span, std::string, std::string_view,
    std::vector;
using Bytes = span<const byte>;

template <typename T>
Bytes BytesOf(const vector<T>& values) {
  return std::as_bytes(span(values));
}

bool Equal(span<const float> actual, const vector<float>& expected) {
  return std::equal(actual.begin(), actual.end(), expected.begin(), expected.end());
}

template <typename T>
T Value(absl::StatusOr<T> result) {
  Check(result.ok(), result.status().ToString().c_str(), __LINE__);
  return *std::move(result);
}

// clang-format off
void CheckStructs() {
  FIELDS(Limits, (max_candidates, int32_t), (max_output_bytes, size_t), (max_gathered_bytes, size_t))
  FIELDS(Context, (deadline, Context::Clock::time_point), (cancelled, const std::atomic<bool>*),
         (limits, optional<Limits>))
  FIELDS(Placement, (executor, shared_ptr<Executor>), (store, shared_ptr<RowStore>),
         (shared, const Table*), (columns, uint32_t))
  FIELDS(EngineOptions, (limits, Limits), (executor, shared_ptr<Executor>),
         (gpus, vector<shared_ptr<Executor>>), (placements, vector<vector<Placement>>),
         (gather_memory, shared_ptr<OutputAllocator>),
         (defer, std::function<void(std::function<void()>)>))
  FIELDS(KeyedJagged, (keys, span<const string_view>), (lengths, Bytes), (values, Bytes),
         (weights, Bytes), (lengths_type, DataType), (values_type, DataType))
  FIELDS(GroupSpec, (name, string_view), (keys, span<const string_view>), (per_candidate, bool))
  FIELDS(DenseTensor, (name, string_view), (values, Bytes))
  FIELDS(TopK, (output, string_view), (k, int32_t))
  FIELDS(Request, (candidates, span<const int32_t>), (request_features, span<const KeyedJagged>),
         (candidate_features, span<const KeyedJagged>), (outputs, span<const string_view>),
         (groups, span<const GroupSpec>), (output_type, DataType),
         (dense_features, span<const DenseTensor>), (top_k, TopK))
  FIELDS(Tensor, (name, string_view), (type, DataType), (rank, int), (rows, int64_t),
         (columns, int64_t), (data, Bytes), (steps, int64_t), (per_candidate, bool),
         (sequence, bool))
  FIELDS(FeatureStats, (ids, uint64_t), (empty_bags, uint64_t), (out_of_range, uint64_t))
  FIELDS(Stats, (requests, uint64_t), (candidates, uint64_t), (unknown_features, uint64_t),
         (saved_lookups, uint64_t), (features, vector<FeatureStats>))
  FIELDS(TableView, (rows, const byte*), (stride, size_t), (dim, uint32_t), (format, RowFormat),
         (gathered, bool), (num_rows, size_t))
  FIELDS(Destination, (base, byte*), (row_stride, size_t), (column, uint32_t))
  FIELDS(Bags, (ids, const void*), (offsets, const uint32_t*), (weights, const float*),
         (num_bags, uint32_t), (num_ids, uint32_t), (id_type, DataType))
  FIELDS(PoolTask, (table, TableView), (bags, Bags), (destinations, const Destination*),
         (num_destinations, uint32_t), (num_repeated, uint32_t), (repeats, const uint32_t*),
         (output_type, DataType), (mean, bool))
  FIELDS(Columns, (begin, uint32_t), (end, uint32_t))
  FIELDS(Home, (kind, Home::Kind), (gpu, optional<uint32_t>))
  FIELDS(TableInfo, (name, string), (format, RowFormat), (rows, int64_t), (dim, uint32_t),
         (stride, size_t), (out_of_range, OutOfRange), (has_id_map, bool),
         (unknown_row, optional<int64_t>), (keyed_by_id, bool), (is_mutable, bool),
         (optimizer, Optimizer), (state_offset, size_t))
  FIELDS(RowPart::Range, (offset, size_t), (size, size_t))
  FIELDS(RowPart, (ranges, std::array<RowPart::Range, 2>))
  FIELDS(TableFile::Reading, (threads, int), (on_block, std::function<absl::Status(size_t)>))
  FIELDS(TableReader::Block, (first_row, size_t), (rows, size_t))
  FIELDS(RowFetch, (keys, span<const int64_t>), (part, RowPart), (out, byte*), (found, bool*),
         (slots, const uint32_t*))
  FIELDS(RowStore::Counts, (hits, uint64_t), (misses, uint64_t))
  FIELDS(Table, (view, TableView), (memory, Memory), (bytes, size_t), (checksum, string))
  FIELDS(Shard, (columns, Columns), (executor, uint32_t), (resident, Table),
         (store, shared_ptr<RowStore>))
  FIELDS(Work, (tasks, span<const PoolTask>), (outputs, span<byte>), (sole_writer, bool))
  FIELDS(GpuOptions, (device, int), (slots, int), (slot_input_bytes, size_t),
         (slot_output_bytes, size_t), (max_input_bytes, size_t), (max_waiting, size_t),
         (on_broken, std::function<void(const absl::Status&)>))
  FIELDS(Gpu, (description, string), (executor, shared_ptr<Executor>),
         (output_memory, BufferPool::Source))
  FIELDS(NameIndex::Added, (index, uint32_t), (is_new, bool))
  FIELDS(Feature, (name, string), (request_only, bool), (weighted, bool), (position_weighted, bool))
  FIELDS(Lookup, (feature, uint32_t), (table, uint32_t), (pooling, Pooling), (weighted, bool),
         (padding_id, optional<int64_t>), (default_id, optional<int64_t>), (max_length, uint32_t),
         (keep_last, bool), (padded_length, uint32_t), (position_weights, string))
  FIELDS(Key, (name, string), (lookups, vector<uint32_t>))
  FIELDS(Group, (name, string), (keys, vector<uint32_t>))
  FIELDS(DenseFeature, (name, string), (request_only, bool), (dim, uint32_t),
         (defaults, vector<float>), (used, bool))
  FIELDS(HeadOutput, (name, string), (request_only, bool), (row_shape, vector<int64_t>))
  FIELDS(Schema, (tables, vector<TableInfo>), (features, vector<Feature>),
         (lookups, vector<Lookup>), (mean_lengths, vector<float>), (keys, vector<Key>),
         (groups, vector<Group>), (default_outputs, vector<string>), (dense, vector<DenseFeature>),
         (head_outputs, vector<HeadOutput>), (head_features, vector<uint32_t>),
         (fingerprint, string), (feature_index, NameIndex), (key_index, NameIndex),
         (group_index, NameIndex), (dense_index, NameIndex), (head_output_index, NameIndex))
  FIELDS(ModelFolder, (path, string), (config, v1::ModelConfig), (schema, Schema),
         (tables, vector<TableFile>), (id_maps, vector<optional<ModelFolder::IdMapFiles>>),
         (position_weights, std::map<string, TableFile>), (golden, v1::GoldenRequests),
         (head, shared_ptr<const Head>), (head_bytes, size_t), (head_provider, string))
  FIELDS(KeyError, (key, string), (values, size_t), (wrong, size_t), (largest, double),
         (largest_tolerance, double))
  FIELDS(TableUpdate, (table, size_t), (rows, vector<int64_t>), (weights, vector<byte>),
         (state, vector<float>), (evict_ids, vector<int64_t>), (admit_ids, vector<int64_t>),
         (admit_rows, vector<int64_t>))
  FIELDS(Update, (tables, vector<TableUpdate>), (head_bytes, string),
         (head, shared_ptr<const Head>))
  FIELDS(UpdateStamp, (base, string), (checksum, string), (published_ms, int64_t))
  FIELDS(client::Tls, (ca, string), (certificate, string), (key, string), (server_name, string))
  FIELDS(client::ClientOptions, (timeout, std::chrono::milliseconds), (retries, int),
         (backoff, std::chrono::milliseconds), (tls, optional<client::Tls>), (admin_token, string))
}
// clang-format on

template <auto... kValues>
constexpr bool CountFromZero() {
  int next = 0;
  return ((static_cast<int>(kValues) == next++) && ...);
}

static_assert(CountFromZero<DataType::kFp32, DataType::kFp16, DataType::kBf16, DataType::kInt32,
                            DataType::kInt64>());
static_assert(CountFromZero<RowFormat::kFp32, RowFormat::kFp16, RowFormat::kBf16, RowFormat::kFp8,
                            RowFormat::kInt8, RowFormat::kInt4, RowFormat::kInt2>());
static_assert(CountFromZero<OutOfRange::kReject, OutOfRange::kSkip, OutOfRange::kRowZero,
                            OutOfRange::kModulo>());
static_assert(CountFromZero<Optimizer::kUnknown, Optimizer::kSgd, Optimizer::kRowwiseAdagrad,
                            Optimizer::kAdagrad, Optimizer::kAdam>());
static_assert(CountFromZero<Home::kAuto, Home::kGpu, Home::kRam, Home::kSsd, Home::kRedis>());
static_assert(CountFromZero<Pooling::kSum, Pooling::kMean, Pooling::kNone>());
static_assert(CountFromZero<ModelFolder::kFiles, ModelFolder::Use::kServing>());

// A later release may raise a limit.
static_assert(kMaxIds >= 1 << 30 && kMaxColumns >= 1 << 24 && kMaxTableBytes >= 1ULL << 50 &&
              kMaxUpdateBytes >= 1 << 30 && kMaxPlaces >= 1'000'000 &&
              kMaxHeadCandidates >= 1 << 16 && kMaxNameBytes >= 1024);
static_assert(kTableSlack == 64 && kSkippedId == -1 && BufferPool::kUsualIdleBytes > 0);
static_assert(OutputAllocator::kAlignment == 64 && OutputAllocator::Aligned(65) == 128);
static_assert(SizeOf(DataType::kBf16) == 2 && IsInteger(DataType::kInt32));
static_assert(HasScale(RowFormat::kInt8) && IsFloat(RowFormat::kBf16));
static_assert(HeaderBytes(RowFormat::kInt4) == 4 && ElementBits(RowFormat::kInt4) == 4);
static_assert(ColumnsPerByte(RowFormat::kInt2) == 4 && RowBytes(RowFormat::kInt4, 3) == 6);
static_assert(BlockRows(1024) == 1024 && StateValues(Optimizer::kAdam, 3) == 6U);
static_assert(client::Integer<int32_t> && !client::Integer<float>);

void CheckHelpers() {
  KeepFreedMemory();
  LimitArenas(2);
  CHECK(Cat(string_view("a"), 1) == "a1" && ToAbsl("ab").size() == 2);
  CHECK(IsUtf8("é") && !IsUtf8("\xff") && IsPrintable("é") && !IsPrintable("\n"));
  CHECK(Escape("\x01") == "\\x01" && Quote("a") == "\"a\"");
  CHECK(FormatBytes(512) == "512 B" && OverLimit(3 << 19, 1 << 20).starts_with("1.5 MiB"));
  CHECK(absl::IsAborted(Await([](Done done) { done(absl::AbortedError("")); })));

  const int64_t ids[] = {4, 5, 6};
  const uint32_t offsets[] = {0, 1, 3};
  const Bags bags{ids, offsets, nullptr, 2, 3};
  CHECK(BagStart(bags, 1) == 1 && BagLength(bags, 1) == 2 && IdAt(bags, 2) == 6);

  const TableInfo table{"t", RowFormat::kFp32, 10, 2, 8, OutOfRange::kModulo};
  CHECK(table.bytes() == 80 && table.ViewAt(nullptr).num_rows == 10 && !table.state_values());
  CHECK(table.Slice({1, 2}).stride == 4 && StandIn(-1, table) == 9);
  CHECK(FindRow(3, table, nullptr) == 3 && !FindRow(10, table, nullptr));
  CHECK(Columns{1, 3}.size() == 2 && Columns{0, 1} < Columns{1, 2} && Lookup{} < Lookup{1});
  CHECK(Home{Home::kGpu, 1}.name() == "cuda:1" && Home{Home::kSsd}.is_store() && Home{} == Home{});
  CHECK(RowPart::Of(table, {0, 2}) == RowPart::Bytes(0, 8) && RowPart::Bytes(4, 4).size() == 4);
  const HeadOutput output{"o", false, {2, 3}};
  CHECK(output.columns() == 6 && output.Shape(1, 5) == vector<int64_t>{5, 2, 3});

  NameIndex names;
  CHECK(names.Add("a").is_new && names.Add("b").index == 1 && names.Find("b") == 1U);

  const int64_t rows[] = {2, 1, 0};
  CHECK(IdMap::Bytes(100) > 0 && !IdMap::CheckRows(ids, rows, 2).ok());
  IdMap map = Value(IdMap::Build(ids, rows, 3)).WithRoomFor(100);
  map.Prefetch(4);
  map.Admit(9, 1);
  map.Evict(5);
  CHECK(map.HasRoomFor(1) && map.Find(9) == 1 && !map.Find(5) && map.Sorted().size() == 3);

  const GpuOptions gpu{.slots = 2, .slot_input_bytes = 3, .slot_output_bytes = 4};
  CHECK(gpu.device_bytes() == 14 && gpu.pinned_bytes() == 6);
  CHECK(CountGpus() > 0 || !OpenGpu().ok());
  CHECK(!OpenGpu({.device = CountGpus()}).ok());
}

void CheckMemory() {
  const Memory pages = Value(AllocatePages(100));
  CHECK(pages.get()[99] == byte{0});
  BufferPool pool(1 << 20, AllocatePages, 0);
  Lease lease = Value(pool.Allocate(100));
  Lease copy = lease;
  lease = Lease();
  CHECK(copy.bytes().size() >= 100 && lease.bytes().empty() && pool.leased_bytes() >= 100);
  Lease::Drop(std::move(copy).Detach());
  CHECK(pool.leased_bytes() == 0 && absl::IsResourceExhausted(pool.Allocate(2 << 20).status()));
}

void CheckFiles(const string& folder) {
  const string path = folder + "/notes.txt";
  CHECK(FileSignature(path).empty() && WriteText(path, " token\n").ok() && SyncFolder(folder).ok());
  CHECK(Value(ReadText(path, 100)) == " token\n" && Value(ReadToken(path)) == "token");
  CHECK(!FileSignature(path).empty() && !File::Create(path).ok());
  File created = Value(File::Create(folder + "/notes.bin"));
  CHECK(created.Append(BytesOf<float>({1, 2})).ok() && created.Sync().ok());
  const auto file = std::make_shared<const File>(Value(File::Open(created.path())));
  vector<float> read(1);
  CHECK(file->size() == 8 && file->ReadAt(4, std::as_writable_bytes(span(read))).ok());
  CHECK(Equal(read, {2}) && Value(File::OpenFolder(folder)).TryLock());

  Checksum checksum(1, 8);
  checksum.Add(0, BytesOf<float>({1, 2}));
  CHECK(checksum.blocks() == 1 && HashOf({}) == "99aa06d3014798d86001c324468d497f");
  TableFile table({"t", RowFormat::kFp32, 1, 2, 8}, file, 0, checksum.Finish());
  table.set_reading({.threads = 1});
  CHECK(table.has_rows() && table.reading().threads == 1);
  CHECK(Value(ReadChecksum(table)) == table.checksum());
  read = {0, 0};
  byte* const out = reinterpret_cast<byte*>(read.data());
  TableReader reader(table);
  CHECK(reader.blocks() == 1 && reader.block(0).rows == 1 && reader.Read(0, out).ok());
  CHECK(reader.Finish().ok() && reader.checksum() == table.checksum() && Equal(read, {1, 2}));
  CHECK(table.Slice({1, 2}).ReadRows(0, {out, 4}).ok() && Equal(read, {2, 2}));
  CHECK(ReadWhole(table, out).ok() && Equal(read, {1, 2}));
  CHECK(ModelFolder::IdMapFiles{.ids = table, .rows = table}.rows.info().name == "t");
}

class HeapAllocator final : public OutputAllocator {
 public:
  absl::StatusOr<Lease> Allocate(size_t bytes) override {
    ++allocations;
    return Lease(new Block(Value(AllocatePages(bytes + 1)), bytes));
  }

  int allocations = 0;

 private:
  class Block final : public Lease::Buffer {
   public:
    Block(Memory memory, size_t bytes) : Buffer({memory.get(), bytes}), memory_(memory) {}

   private:
    void Release() override { delete this; }

    Memory memory_;
  };
};

// Overrides only what is pure, so every other method must keep a default.
class SmallestExecutor : public Executor {
 public:
  absl::StatusOr<Table> Load(const TableFile& file) override { return cpu->Load(file); }
  void Pool(const Work& work, const Context& context, Done done) override {
    tasks += work.tasks.size();
    cpu->Pool(work, context, std::move(done));
  }

  const shared_ptr<Executor> cpu = MakeCpuExecutor();
  size_t tasks = 0;
};

class FullExecutor final : public SmallestExecutor {
 public:
  absl::Status CheckRoom(span<const TableInfo> tables) override { return cpu->CheckRoom(tables); }
  absl::StatusOr<size_t> FreeBytes() override { return cpu->FreeBytes(); }
  bool works_apart() const override { return false; }
  absl::StatusOr<Write> StageRows(const Table& table, span<const int64_t> rows,
                                  const TableView& values) override {
    staged += rows.size();
    return cpu->StageRows(table, rows, values);
  }

  size_t staged = 0;
};

// Its row i is [-i, 5].
class ComputedStore final : public RowStore {
 public:
  void Fetch(const RowFetch& fetch, const Context& context, Done done) override {
    for (size_t i = 0; i < fetch.keys.size(); ++i) {
      const RowFetch one = fetch.Part(i, i + 1);
      const vector<float> row = {-static_cast<float>(one.keys[0]), 5};
      one.part.Copy(BytesOf(row).data(), one.Out(0));
      if (fetch.found != nullptr) fetch.found[fetch.Slot(i)] = true;
      ++counts_.misses;
    }
    done(context.Check());
  }
  Counts counts() const override { return counts_; }

 private:
  Counts counts_;
};

// One ranking request in which "user" is [1, 2], with two candidates whose "item" is 4 and 7.
struct Example {
  const vector<string_view> user_key = {"user"}, item_key = {"item"};
  const vector<int32_t> two = {2}, ones = {1, 1};
  const vector<int64_t> user_ids = {1, 2}, item_ids = {4, 7};
  const KeyedJagged user{user_key, BytesOf(two), BytesOf(user_ids)};
  const KeyedJagged item{.keys = item_key, .lengths = BytesOf(ones), .values = BytesOf(item_ids)};
  Request request{two, {&user, 1}, {&item, 1}};
};

bool Gives(const Engine& engine, const Request& request, string_view output,
           const vector<float>& expected) {
  BufferPool buffers(1 << 24);
  Result result;
  return engine.Run(request, buffers, result).ok() && result.Find(output) != nullptr &&
         Equal(result.Find(output)->As<float>(), expected);
}

void CheckRuns(const string& path) {
  const auto engine = Value(Engine::Load(path));
  CHECK(engine->schema().is_mutable() && engine->golden().requests().empty());
  CHECK(engine->table_bytes() >= 160 && engine->shards(0).size() == 1 && !engine->has_stores());
  Example example;
  HeapAllocator allocator;
  Result result;
  bool done = false;
  engine->Run(example.request, {}, allocator, result, [&](absl::Status s) { done = s.ok(); });
  CHECK(done && allocator.allocations > 0 && result.outputs.size() == 1 && result.sequence == 0);
  const Tensor& pair = *result.Find("pair");
  CHECK(pair.rows == 2 && pair.columns == 4 && Equal(pair.As<float>(), {3, 2, 4, 1, 3, 2, 7, 1}));
  CHECK(result.stats.candidates == 2 && result.stats.features[0].ids == 2);
  CHECK(result.lease.bytes().size() >= 32 && !result.names.empty());
  Result moved = std::move(result);
  moved.Reset(3);
  CHECK(moved.outputs.empty() && moved.stats.features.size() == 3);

  const std::atomic<bool> cancelled = true;
  const auto run = [&](const Context& context) {
    return engine->Run(example.request, allocator, moved, context);
  };
  CHECK(absl::IsCancelled(run({.cancelled = &cancelled})));
  CHECK(absl::IsDeadlineExceeded(run({Context::Clock::now()})));
  CHECK(absl::IsInvalidArgument(run({.limits = Limits{1}})));
  const GroupSpec group{"mine", example.user_key, true};
  example.request.groups = {&group, 1};
  CHECK(Gives(*engine, example.request, "mine", {3, 2, 3, 2}));

  v1::GoldenRequests actual;
  v1::GoldenRequest& golden = *actual.add_requests();
  golden.add_candidates(1);
  golden.add_keys()->set_name("item");
  v1::GoldenRequest::Feature& feature = *golden.add_features();
  feature.set_name("item");
  feature.add_lengths(1);
  feature.add_ids(6);
  CHECK(RunGolden(*engine, golden).ok() && golden.keys(0).values(0) == 6);
  v1::GoldenRequests expected = actual;
  expected.mutable_requests(0)->mutable_keys(0)->mutable_tolerances()->Resize(2, 0);
  CHECK(CheckKeyErrors(CompareGolden(expected, actual)).ok());
  expected.mutable_requests(0)->mutable_keys(0)->set_values(0, 5);
  const vector<KeyError> errors = CompareGolden(expected, actual);
  CHECK(!errors[0].ok() && errors[0].wrong == 1 && !CheckKeyErrors(errors).ok());
}

void CheckPlacements(const ModelFolder& folder) {
  const auto executor = std::make_shared<SmallestExecutor>();
  const auto store = std::make_shared<ComputedStore>();
  const auto gather_memory = std::make_shared<HeapAllocator>();
  const auto first = Value(Engine::Load(folder, {.executor = MakeCpuExecutor(2)}));
  const Table& shared = first->shards(2)[0].resident;
  const auto engine = Value(
      Engine::Load(folder, {.placements = {{{.store = store}}, {{executor}}, {{.shared = &shared}}},
                            .gather_memory = gather_memory}));
  CHECK(engine->has_stores() &&
        Gives(*engine, Example().request, "pair", {-3, 10, 4, 1, -3, 10, 7, 1}));
  CHECK(executor->tasks == 1 && store->counts().misses == 2 && gather_memory->allocations > 0);
  CHECK(engine->shards(2)[0].resident.view.rows == shared.view.rows);
  const int64_t key = 8;
  vector<float> row(2);
  CHECK(store->FetchAndWait({{&key, 1}, RowPart::Bytes(0, 8), reinterpret_cast<byte*>(&row[0])})
            .ok());
  CHECK(Equal(row, {-8, 5}));
}

void CheckUpdates(const ModelFolder& folder) {
  const vector<float> row = {40, 2};
  const Update update{{{1, {4}, {BytesOf(row).begin(), BytesOf(row).end()}}}};
  const string base = Value(BaseFingerprint(folder));
  CHECK(base == Value(BaseFingerprint(folder, {{0, Value(ReadChecksum(folder.tables[0]))}})));
  CHECK(WriteUpdate(folder.path + "/draft", folder.schema, base, update).ok());
  const File draft = Value(File::Open(folder.path + "/draft"));
  CHECK(Value(ReadUpdateStamp(draft)).base == base && Value(ReadUpdate(draft, folder)).rows() == 1);
  CHECK(Value(PublishUpdate(folder, base, update)) == 1 && Value(LastUpdate(folder.path)) == 1);
  CHECK(absl::IsAlreadyExists(PublishUpdate(folder, base, update, 1).status()));

  const auto executor = std::make_shared<FullExecutor>();
  const auto engine = Value(Engine::Load(folder.path, {.executor = executor}));
  const auto apply = [&](const Update& next, int64_t number) {
    return engine->Apply(next, number);
  };
  UpdateLog log(folder, base);
  CHECK(log.CatchUp(apply, 0).ok() && log.sequence() == 0);
  CHECK(log.CatchUp(UpdateLog::Applier(apply)).ok() && log.sequence() == 1);
  CHECK(log.base() == base && log.stamp().published_ms > 0 && executor->staged == 1);
  CHECK(Gives(*engine, Example().request, "pair", {3, 2, 40, 2, 3, 2, 7, 1}));
  // The released headers only declare Overlay, so this overload can be named but not called.
  absl::StatusOr<int64_t> (*volatile replay)(const ModelFolder&, Overlay&, int64_t) = ReplayUpdates;
  CHECK(replay != nullptr);
}

void CheckEngine(const string& path) {
  CheckStructs();
  CheckHelpers();
  CheckMemory();
  CheckRuns(path);
  const ModelFolder folder = Value(ModelFolder::Open(path));
  CHECK(ModelName(path) == "model" && !FolderSignature(path).empty());
  CHECK(folder.config.tables_size() == 3 && folder.head == nullptr);
  CHECK(folder.schema.feature_index.Find("item") == 1U && folder.position_weights.size() == 1);
  CHECK(Value(folder.LoadIdMap(0)) == nullptr && Value(folder.LoadIdMap(2))->Find(500) == 1);
  CHECK(Value(ReadVector<int64_t>(folder.id_maps[2]->ids)) == vector<int64_t>{300, 500});
  CheckPlacements(folder);
  CheckUpdates(folder);
  CheckFiles(path);
}

void CheckHead(const string& path) {
  const ModelFolder folder = Value(ModelFolder::Open(path));
  const Schema& schema = folder.schema;
  CHECK(folder.head != nullptr && folder.head_bytes == Value(ReadHeadFile(folder)).size());
  CHECK(schema.head_outputs == vector<HeadOutput>{{"score", false, {}}});
  CHECK(schema.head_output_index.Find("score") == 0U && schema.head_features.size() == 2);
  CHECK(schema.dense.size() == 1 && schema.dense[0].name == "price" && schema.dense[0].used);
  CHECK(Value(ModelFolder::Open(path, ModelFolder::kServing)).schema.head_outputs ==
        schema.head_outputs);

  Example example;
  const vector<float> prices = {0.5, 0.25};
  const DenseTensor price{"price", BytesOf(prices)};
  example.request.dense_features = {&price, 1};
  CHECK(Gives(*Value(Engine::Load(path)), example.request, "score", {16.5, 25.25}));
  const auto engine = Value(Engine::Load(folder));
  CHECK(engine->schema().head_outputs == schema.head_outputs);
  CHECK(Gives(*engine, example.request, "score", {16.5, 25.25}));
  const vector<KeyError> errors = Value(ReplayGolden(*engine));
  CHECK(errors.size() == 3 && CheckKeyErrors(errors).ok());

  CHECK(Value(ReplayUpdates(folder, [&](const Update& update, int64_t sequence) {
          CHECK(update.head != nullptr && !update.head_bytes.empty());
          return engine->Apply(update, sequence);
        })) == 1);
  CHECK(Gives(*engine, example.request, "score", {122.5, 44.25}));
  example.request.top_k = {"score", 1};
  CHECK(Gives(*engine, example.request, "score", {122.5}));
}

void CheckClient(const string& target) {
  const vector<int64_t> user = {1, 2}, items = {4, 7};
  const vector<float> ones = {1, 1};
  client::RequestBuilder builder;
  builder.AddRequest().Set("user", user, ones);
  for (const int64_t& item : items) builder.AddCandidate().Set("item", {&item, 1});
  CHECK(builder.status().ok());
  v1::PredictRequest request = Value(builder.Build("model"));
  const client::Client remote(target, {.retries = 1});
  v1::PredictResponse reply = Value(remote.Predict(request));
  const v1::Tensor& pair = *client::FindOutput(reply, "pair");
  CHECK(client::CheckTensor(pair).ok() && !client::Lengths(pair).ok());
  CHECK(Equal(Value(client::Floats(pair)), {3, 2, 4, 1, 3, 2, 7, 1}));

  const vector<string> keys = {"item"};
  const vector<int32_t> lengths = {2, 0};
  *request.mutable_candidate_features(0) =
      client::MakeKeyedJagged<int32_t, int64_t>(keys, lengths, items);
  request.set_output_type(v1::TYPE_FP16);
  CHECK(remote.Predict(request, reply).ok());
  CHECK(Value(client::HalfBits(reply.outputs(0)))[2] == 0x4980);  // 11
  CHECK(Value(client::RequestBuilder().SetDense("d", ones).Build("m")).dense_features(0).values() ==
        client::MakeDense("d", ones).values());

  CHECK(Value(remote.GetModelMetadata("model")).tables_size() == 3);
  CHECK(absl::IsNotFound(remote.GetModelMetadata("model", 9).status()));
  CHECK(Value(client::Client(target).ListModels()).models(0).name() == "model");
  CHECK(Value(remote.GetStatus()).ready());
  // The server was started without the flags that allow these.
  CHECK(absl::IsPermissionDenied(remote.Load("model").status()));
  CHECK(absl::IsPermissionDenied(remote.Unload("model", 1).status()));
  CHECK(absl::IsPermissionDenied(remote.Learn(v1::LearnRequest()).status()));
}

int main(int argc, char** argv) {
  CHECK(argc == 3);
  const std::map<string, void (*)(const string&)> parts = {
      {"engine", CheckEngine}, {"head", CheckHead}, {"client", CheckClient}};
  parts.at(argv[1])(argv[2]);
  std::puts("passed");
}
