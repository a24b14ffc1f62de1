#pragma once

#include "sparse_arch/tables/info.h"

namespace sparch {

constexpr int64_t StandIn(int64_t id, const TableInfo& table) { return FallbackRow(id, table); }

}  // namespace sparch
