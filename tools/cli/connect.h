#pragma once

#include <chrono>

#include "sparch/client.h"
#include "tools/cli/commands.h"

namespace sparch::cli {

inline client::ClientOptions OptionsFor(const Remote& remote) {
  const std::chrono::duration<double> timeout(remote.timeout_seconds);
  client::ClientOptions options{std::chrono::ceil<std::chrono::milliseconds>(timeout)};
  const client::Tls tls{remote.tls_ca, remote.tls_certificate, remote.tls_key,
                        remote.tls_server_name};
  if (remote.tls || !(tls.ca + tls.certificate + tls.key + tls.server_name).empty())
    options.tls = tls;
  return options;
}

inline client::Client Connect(const Remote& remote, int retries = client::ClientOptions().retries) {
  client::ClientOptions options = OptionsFor(remote);
  options.retries = retries;
  return client::Client(remote.target, options);
}

}  // namespace sparch::cli
