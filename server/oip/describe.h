// Describes a model as the Open Inference Protocol and Triton's extensions show it.
#pragma once

#include "oip/open_inference.pb.h"
#include "server/models/served_model.h"

namespace sparch::server {

// The caller adds the list of versions. Only the default outputs are listed, because tools ask for
// every output that they find here.
inference::ModelMetadataResponse DescribeMetadata(const ServedModel& model);
inference::ModelConfigResponse DescribeConfig(const ServedModel& model);
inference::ModelStatisticsResponse::Version DescribeUsage(const ServedModel& model);

}  // namespace sparch::server
