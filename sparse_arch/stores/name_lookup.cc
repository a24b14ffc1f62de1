#include "sparse_arch/stores/name_lookup.h"

#include <arpa/inet.h>
#include <netdb.h>

#include <array>
#include <system_error>
#include <thread>

#include "base/status.h"
#include "sparse_arch/memory/out_of_memory.h"

namespace sparch {

absl::StatusOr<std::string> ResolveHost(const std::string& host) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  int error = getaddrinfo(host.c_str(), nullptr, &hints, &found);
  std::array<char, NI_MAXHOST> text{};
  if (error == 0) {
    const addrinfo* chosen = found;
    while (chosen != nullptr && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
    if (chosen == nullptr) chosen = found;
    error = getnameinfo(chosen->ai_addr, chosen->ai_addrlen, text.data(), text.size(), nullptr, 0,
                        NI_NUMERICHOST);
    freeaddrinfo(found);
  }
  if (error == EAI_SYSTEM) return ErrnoError("looking up its name");
  if (error != 0) return absl::UnavailableError(gai_strerror(error));
  return std::string(text.data());
}

std::future<absl::StatusOr<std::string>> LookUpHost(const std::string& host,
                                                    const Resolver& resolve,
                                                    std::function<void()> on_ready) {
  const auto result = std::make_shared<std::promise<absl::StatusOr<std::string>>>();
  std::future<absl::StatusOr<std::string>> future = result->get_future();
  in6_addr parsed{};
  if (inet_pton(AF_INET, host.c_str(), &parsed) == 1 ||
      inet_pton(AF_INET6, host.c_str(), &parsed) == 1) {
    result->set_value(host);
    return future;
  }
  try {
    std::thread([=, on_ready = std::move(on_ready)] {
      result->set_value(CatchOutOfMemory([&] { return resolve(host); }));
      on_ready();
    }).detach();
  } catch (const std::system_error& error) {
    result->set_value(absl::ResourceExhaustedError(Cat("cannot start a thread: ", error.what())));
  }
  return future;
}

}  // namespace sparch
