#include "server/metrics_endpoint.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/gzip_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <prometheus/counter.h>
#include <prometheus/registry.h>
#include <prometheus/summary.h>
#include <prometheus/text_serializer.h>
#include <sys/socket.h>

#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/text.h"
#include "sparse_arch/memory/out_of_memory.h"

namespace sparch::server {
namespace {

// A client that says nothing, or takes nothing, holds one of the threads until the timeout.
constexpr int kScrapeThreads = 4;
constexpr timeval kScrapeTimeout{.tv_sec = 5};
constexpr size_t kMaxHttpHeadBytes = 16 << 10;

// Returns a request up to the end of its headers, or "" if that does not come.
std::string ReceiveHttpHead(int socket) {
  std::string head;
  std::array<char, 4096> block{};
  while (!absl::StrContains(head, "\n\r\n") && !absl::StrContains(head, "\n\n")) {
    const ssize_t count = recv(socket, block.data(), block.size(), 0);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0 || head.size() >= kMaxHttpHeadBytes) return "";
    head.append(block.data(), static_cast<size_t>(count));
  }
  return head;
}

void SendAll(int socket, std::string_view text) {
  while (!text.empty()) {
    const ssize_t count = send(socket, text.data(), text.size(), MSG_NOSIGNAL);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return;
    text.remove_prefix(static_cast<size_t>(count));
  }
}

bool AcceptsGzip(const std::string& head) {
  for (const absl::string_view line : absl::StrSplit(head, '\n')) {
    if (absl::StartsWithIgnoreCase(line, "accept-encoding:"))
      return absl::StrContains(line, "gzip");
  }
  return false;
}

std::string Gzip(const std::string& text) {
  namespace io = google::protobuf::io;
  std::string compressed;
  io::StringOutputStream sink(&compressed);
  io::GzipOutputStream gzip(&sink);
  io::CodedOutputStream(&gzip).WriteString(text);
  gzip.Close();
  return compressed;
}

std::string HttpReply(const char* status, const std::string& body = "", const char* headers = "") {
  return Cat("HTTP/1.1 ", status, "\r\nContent-Type: text/plain; charset=utf-8\r\n", headers,
             "Content-Length: ", body.size(), "\r\nConnection: close\r\n\r\n", body);
}

// Makes the replies, and adds the metrics that Prometheus's own web server has. Thread-safe.
class Scrapes {
 public:
  explicit Scrapes(std::function<std::vector<prometheus::MetricFamily>()> collect)
      : collect_(std::move(collect)) {}

  std::string ReplyTo(const std::string& head) {
    const std::vector<absl::string_view> words =
        absl::StrSplit(head, absl::MaxSplits(absl::ByAnyChar(" ?"), 2));
    if (words.size() < 3) return HttpReply("400 Bad Request");
    if (words[0] != "GET") return HttpReply("405 Method Not Allowed", "", "Allow: GET\r\n");
    if (absl::StripSuffix(words[1], "/") != "/metrics") return HttpReply("404 Not Found");

    const auto start = std::chrono::steady_clock::now();
    const prometheus::TextSerializer serializer;
    std::string body = serializer.Serialize(own_.Collect()) + serializer.Serialize(collect_());
    const bool compress = AcceptsGzip(head);
    if (compress) body = Gzip(body);
    const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
    microseconds_.Observe(time.count());
    bytes_.Increment(static_cast<double>(body.size()));
    count_.Increment();
    return HttpReply("200 OK", body, compress ? "Content-Encoding: gzip\r\n" : "");
  }

 private:
  prometheus::Counter& AddCounter(const char* name, const char* help) {
    return prometheus::BuildCounter().Name(name).Help(help).Register(own_).Add({});
  }

  const std::function<std::vector<prometheus::MetricFamily>()> collect_;
  prometheus::Registry own_;
  prometheus::Counter& bytes_ = AddCounter("exposer_transferred_bytes_total", "Bytes scraped.");
  prometheus::Counter& count_ = AddCounter("exposer_scrapes_total", "Scrapes answered.");
  prometheus::Summary& microseconds_ =
      prometheus::BuildSummary()
          .Name("exposer_request_latencies")
          .Help("Time to answer a scrape, in microseconds.")
          .Register(own_)
          .Add({}, prometheus::Summary::Quantiles{{0.5, 0.05}, {0.9, 0.01}, {0.99, 0.001}});
};

}  // namespace

std::unique_ptr<Acceptor> ServeScrapes(
    ListeningSockets listening, std::function<std::vector<prometheus::MetricFamily>()> collect) {
  const auto answer = [scrapes = std::make_shared<Scrapes>(std::move(collect))](
                          Descriptor connection, const std::stop_token& stop) {
    const int socket = connection.get();
    const std::stop_callback interrupt(stop, [socket] { shutdown(socket, SHUT_RDWR); });
    for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO})
      setsockopt(socket, SOL_SOCKET, option, &kScrapeTimeout, sizeof(kScrapeTimeout));
    return CatchOutOfMemory([&] {
      const std::string head = ReceiveHttpHead(socket);
      if (!head.empty()) SendAll(socket, scrapes->ReplyTo(head));
      return absl::OkStatus();
    });
  };
  return std::make_unique<Acceptor>(std::move(listening), kScrapeThreads, answer);
}

}  // namespace sparch::server
