#include "sparse_arch/placement/planner.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "sparse_arch/files/table_config.h"
#include "sparse_arch/placement/footprint.h"
#include "sparse_arch/stores/row_cache.h"

namespace sparch {
namespace {

// A table that the planner splits is cut where every format's rows stay whole vectors.
constexpr uint32_t kSplitStep = 16;

class Planner {
 public:
  Planner(const ModelFolder& folder, const Capacity& capacity)
      : folder_(folder), tables_(folder.schema.tables), capacity_(capacity) {
    plan_.gpu_bytes.resize(capacity.gpus.size());
    plan_.ram_bytes = folder.head_bytes;
    const std::vector<double> lookups = ExpectedLookups(folder);
    for (size_t t = 0; t < tables_.size(); ++t) {
      plan_.tables.push_back({.id_map_bytes = IdMapBytes(folder, t), .lookups = lookups[t]});
      plan_.ram_bytes += plan_.tables.back().id_map_bytes;
      for (const WantedShard& shard : WantedShards(Config(t), tables_[t].dim))
        wishes_.push_back({t, shard.columns, shard.home});
    }
  }

  absl::StatusOr<MemoryPlan> Run() && {
    // Those that leave no choice come first, and then the busiest bytes.
    std::ranges::sort(wishes_, {}, [this](const Wish& wish) {
      const bool any_gpu = wish.home.kind == Home::kGpu && !wish.home.gpu;
      const auto bytes = static_cast<double>(RamBytes(wish.table, {0, tables_[wish.table].dim}));
      return std::tuple(wish.home.kind == Home::kAuto, any_gpu,
                        -plan_.tables[wish.table].lookups / bytes, wish.table, wish.columns);
    });
    for (const Wish& wish : wishes_) {
      if (auto status = Grant(wish); !status.ok())
        return At(status, "table ", Quote(tables_[wish.table].name));
    }
    for (TablePlan& table : plan_.tables) std::ranges::sort(table.shards, {}, &ShardPlan::columns);
    SizeCaches();
    FindShortfalls();
    return std::move(plan_);
  }

 private:
  struct Wish {
    size_t table;
    Columns columns;
    Home home;
  };

  const v1::TableConfig& Config(size_t table) const {
    return folder_.config.tables(static_cast<int>(table));
  }
  size_t RamBytes(size_t table, Columns columns) const {
    return WeightBytes(tables_[table], columns, Home::kRam);
  }

  size_t Limit(const Home& home) const {
    if (home.kind != Home::kGpu) return capacity_.ram;
    return capacity_.gpus[*home.gpu] - GpuHeadroom(capacity_.gpus[*home.gpu]);
  }
  size_t& Used(const Home& home) {
    return home.kind == Home::kGpu ? plan_.gpu_bytes[*home.gpu] : plan_.ram_bytes;
  }
  size_t Room(const Home& home) { return Limit(home) - std::min(Limit(home), Used(home)); }

  ShardPlan ShardAt(size_t table, Columns columns, const Home& home) const {
    return {columns, home, WeightBytes(tables_[table], columns, home.kind)};
  }
  size_t Cost(size_t table, const ShardPlan& shard) const {
    if (shard.home.is_store()) return shard.index_bytes + shard.cache_bytes;
    return capacity_.is_loaded && capacity_.is_loaded(table, shard) ? 0 : shard.weight_bytes;
  }

  // A table's shards in stores share its cache_bytes by their columns.
  size_t StatedCacheBytes(size_t table, Columns columns) const {
    size_t stored = 0;
    for (const WantedShard& shard : WantedShards(Config(table), tables_[table].dim))
      stored += shard.home.is_store() ? shard.columns.size() : 0;
    return RowCache::Bytes(Config(table).cache_bytes() / stored * columns.size(),
                           RowBytes(tables_[table].format, columns.size()));
  }

  void Add(size_t table, ShardPlan shard) {
    std::vector<ShardPlan>& shards = plan_.tables[table].shards;
    if (shard.home.kind == Home::kSsd &&
        std::ranges::count(shards, shard.home, &ShardPlan::home) == 0)
      shard.index_bytes = IndexBytes(folder_, table);
    if (shard.home.is_store()) shard.cache_bytes = StatedCacheBytes(table, shard.columns);
    Used(shard.home) += Cost(table, shard);
    shards.push_back(shard);
  }

  std::vector<Home> Gpus() const {
    std::vector<Home> homes;
    homes.reserve(capacity_.gpus.size());
    for (uint32_t gpu = 0; gpu < capacity_.gpus.size(); ++gpu) homes.push_back({Home::kGpu, gpu});
    return homes;
  }

  absl::Status Grant(const Wish& wish) {
    const auto& [table, columns, home] = wish;
    const Home ram{Home::kRam};
    std::vector<Home> homes = Gpus();
    if (home.is_store() || home.kind == Home::kRam || homes.empty()) {
      Add(table, ShardAt(table, columns, home.is_store() ? home : ram));
    } else if (home.gpu) {
      if (*home.gpu >= homes.size())
        return Invalid("it is placed on GPU ", *home.gpu, ", but the last is GPU ",
                       homes.size() - 1);
      Add(table, ShardAt(table, columns, home));
    } else if (!PlaceWhole(wish, homes) && !PlaceSplit(wish, homes)) {
      const Home roomiest =
          std::ranges::max(homes, {}, [this](const Home& gpu) { return Room(gpu); });
      homes.push_back(ram);
      if (home.kind == Home::kGpu || (!PlaceWhole(wish, {ram}) && !PlaceSplit(wish, homes)))
        Add(table, ShardAt(table, columns, home.kind == Home::kGpu ? roomiest : ram));
    }
    return absl::OkStatus();
  }

  // Where it is already, or else in the first that has room: a request then visits few devices.
  bool PlaceWhole(const Wish& wish, const std::vector<Home>& homes) {
    for (const bool only_free : {true, false}) {
      for (const Home& home : homes) {
        const ShardPlan shard = ShardAt(wish.table, wish.columns, home);
        if (Cost(wish.table, shard) > (only_free ? 0 : Room(home))) continue;
        Add(wish.table, shard);
        return true;
      }
    }
    return false;
  }

  // Each of `homes` in turn takes as many columns as it can.
  bool PlaceSplit(const Wish& wish, const std::vector<Home>& homes) {
    std::vector<ShardPlan> shards;
    Columns left = wish.columns;
    for (const Home& home : homes) {
      for (uint32_t count = left.size(); count > 0; count = (count - 1) / kSplitStep * kSplitStep) {
        const ShardPlan shard = ShardAt(wish.table, {left.begin, left.begin + count}, home);
        if (Cost(wish.table, shard) > Room(home)) continue;
        shards.push_back(shard);
        left.begin += count;
        break;
      }
    }
    if (left.size() > 0) return false;
    for (const ShardPlan& shard : shards) Add(wish.table, shard);
    return true;
  }

  void SizeCaches() {
    struct Cache {
      ShardPlan* shard;
      size_t row_bytes;
      size_t wanted;
    };
    std::vector<Cache> open;
    for (size_t t = 0; t < tables_.size(); ++t) {
      for (ShardPlan& shard : plan_.tables[t].shards) {
        if (!shard.home.is_store() || Config(t).has_cache_bytes()) continue;
        const size_t row_bytes = RowBytes(tables_[t].format, shard.columns.size());
        // A tenth of the rows, but of a small table all, with room for their uneven spread.
        const auto rows = static_cast<size_t>(tables_[t].rows);
        const size_t few = std::min<size_t>(2 * rows, (1 << 20) / row_bytes);
        open.push_back(
            {&shard, row_bytes, RowCache::BytesFor(std::max(rows / 10, few), row_bytes)});
      }
    }
    // If a next version like this one could fit, it still does. What a small table leaves goes to
    // the larger.
    const size_t room = Room({Home::kRam});

    size_t left =
        std::min(capacity_.caches, (room >= plan_.ram_bytes ? room - plan_.ram_bytes : room) / 2);
    std::ranges::sort(open, {}, &Cache::wanted);
    for (size_t i = 0; i < open.size(); ++i) {
      const auto& [shard, row_bytes, wanted] = open[i];
      shard->cache_bytes = RowCache::Bytes(std::min(wanted, left / (open.size() - i)), row_bytes);
      plan_.ram_bytes += shard->cache_bytes;
      left -= shard->cache_bytes;
    }
  }

  void FindShortfalls() {
    std::vector<Home> homes = Gpus();
    homes.push_back({Home::kRam});
    for (const Home& home : homes) {
      if (Used(home) <= Limit(home)) continue;
      plan_.shortfalls.push_back({home, Used(home) - Limit(home)});
      ListWaysOut(home);
    }
  }

  void ListWaysOut(const Home& home) {
    size_t int8_saving = 0;
    size_t caches = 0;
    std::pair<size_t, size_t> largest;  // bytes, and table
    for (size_t t = 0; t < tables_.size(); ++t) {
      for (const ShardPlan& shard : plan_.tables[t].shards) {
        caches += shard.cache_bytes;
        if (shard.home != home) continue;
        const size_t quantised =
            QuantisedBytes(tables_[t], shard.columns, home.kind, RowFormat::kInt8);
        int8_saving += shard.weight_bytes - quantised;
        if (!tables_[t].is_mutable || home.kind == Home::kGpu)
          largest = std::max(largest, {shard.weight_bytes, t});
      }
    }
    std::vector<std::string>& ways = plan_.ways_out;
    const std::string table =
        Cat("table ", Quote(tables_[largest.second].name), " (", FormatBytes(largest.first), ")");
    if (int8_saving > 0)
      ways.push_back(
          Cat("`sparch quantize` to INT8 saves ", FormatBytes(int8_saving), " on ", home.name()));
    if (home.kind == Home::kGpu) {
      ways.push_back(Cat("leave the placement of ", table, " to the planner"));
    } else {
      if (largest.first > 0)
        ways.push_back(Cat("`sparch import` moves ", table, " to SSD or Redis"));
      if (caches > 0)
        ways.push_back(Cat("lower cache_bytes, now ", FormatBytes(caches), " in all"));
    }
    ways.emplace_back(home.kind == Home::kGpu ? "use a larger GPU, or more of them" : "add memory");
  }

  const ModelFolder& folder_;
  const std::vector<TableInfo>& tables_;
  const Capacity& capacity_;
  std::vector<Wish> wishes_;
  MemoryPlan plan_;
};

}  // namespace

std::string MemoryPlan::Explain() const {
  const auto short_of = [](std::string* out, const Shortfall& shortfall) {
    *out += Cat(shortfall.home.kind == Home::kRam ? "RAM" : shortfall.home.name(), " is short of ",
                FormatBytes(shortfall.bytes));
  };
  return Cat(absl::StrJoin(shortfalls, ", and ", short_of),
             ". Ways out: ", absl::StrJoin(ways_out, "; "));
}

absl::StatusOr<MemoryPlan> PlanMemory(const ModelFolder& folder, const Capacity& capacity) {
  return Planner(folder, capacity).Run();
}

}  // namespace sparch
