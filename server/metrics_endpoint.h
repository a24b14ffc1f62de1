#pragma once

#include <prometheus/metric_family.h>

#include <functional>
#include <memory>
#include <vector>

#include "server/acceptor.h"

namespace sparch::server {

// Answers GET /metrics in Prometheus's text format, until the result is destroyed. `collect` is
// called for each scrape, on several threads. Debian builds Prometheus's own web server without
// IPv6.
std::unique_ptr<Acceptor> ServeScrapes(
    ListeningSockets listening, std::function<std::vector<prometheus::MetricFamily>()> collect);

}  // namespace sparch::server
