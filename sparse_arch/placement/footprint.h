// What a table takes, and how much it is used, from its config alone.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "sparse_arch/files/model_folder.h"

namespace sparch {

// Of some columns, at `home`. A store holds whole rows, so there it is their share of them.
size_t WeightBytes(const TableInfo& table, Columns columns, Home::Kind home);

// The same after `sparch quantize`, which changes only float tables, if that is less.
size_t QuantisedBytes(const TableInfo& table, Columns columns, Home::Kind home, RowFormat format);

// Of the state that training keeps, whether or not the rows carry it. Nothing if it is unknown.
std::optional<size_t> OptimizerBytes(const TableInfo& table);

// In RAM: the table's id map, and the index of its database on SSD.
size_t IdMapBytes(const ModelFolder& folder, size_t table);
size_t IndexBytes(const ModelFolder& folder, size_t table);

// What a store takes besides the table's weights and state. For Redis it is an estimate.
size_t KeyBytes(const ModelFolder& folder, size_t table, Home::Kind home);

// For each table, the rows that a usual request reads.
std::vector<double> ExpectedLookups(const ModelFolder& folder);

// Of a usual request's default outputs, in fp32.
size_t UsualOutputBytes(const ModelFolder& folder);

}  // namespace sparch
