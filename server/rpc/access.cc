#include "server/rpc/access.h"

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_context.h>
#include <openssl/crypto.h>
#include <openssl/ssl.h>

#include "base/file.h"
#include "base/status.h"

namespace sparch::server {
namespace {

constexpr unsigned kRereadSeconds = 5;

// gRPC would start with files that are not valid, and fail every handshake.
absl::Status CheckFiles(const TlsOptions& tls) {
  for (const auto& [flag, path] : {std::pair("--tls-cert", &tls.certificate),
                                   {"--tls-key", &tls.key},
                                   {"--tls-client-ca", &tls.client_ca}}) {
    if (path->empty()) continue;
    if (auto status = File::Open(*path).status(); !status.ok()) return At(status, flag);
  }
  const std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> context(SSL_CTX_new(TLS_method()),
                                                             SSL_CTX_free);
  // OpenSSL would ask for a password on the terminal.
  SSL_CTX_set_default_passwd_cb(context.get(), [](char*, int, int, void*) { return 0; });
  if (SSL_CTX_use_PrivateKey_file(context.get(), tls.key.c_str(), SSL_FILETYPE_PEM) != 1)
    return Invalid("--tls-key: ", Quote(tls.key), " is not a PEM private key without a password");
  if (SSL_CTX_use_certificate_chain_file(context.get(), tls.certificate.c_str()) != 1)
    return Invalid("--tls-cert: ", Quote(tls.certificate), " is not a usable PEM certificate");
  if (SSL_CTX_check_private_key(context.get()) != 1)
    return Invalid("--tls-key: ", Quote(tls.key), " is not the key of ", Quote(tls.certificate));
  if (!tls.client_ca.empty() && SSL_CTX_load_verify_file(context.get(), tls.client_ca.c_str()) != 1)
    return Invalid("--tls-client-ca: ", Quote(tls.client_ca), " has no PEM certificate");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> MakeCredentials(const TlsOptions& tls) {
  if (tls.certificate.empty() && tls.key.empty() && tls.client_ca.empty())
    return grpc::InsecureServerCredentials();
  if (tls.certificate.empty() || tls.key.empty())
    return Invalid("TLS needs --tls-cert and --tls-key");
  if (auto status = CheckFiles(tls); !status.ok()) return status;

  grpc::experimental::TlsServerCredentialsOptions options(
      std::make_shared<grpc::experimental::FileWatcherCertificateProvider>(
          tls.key, tls.certificate, tls.client_ca, kRereadSeconds));
  options.watch_identity_key_cert_pairs();
  if (!tls.client_ca.empty()) {
    options.watch_root_certs();
    options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return grpc::experimental::TlsServerCredentials(options);
}

absl::Status AdminAccess::Check(const grpc::ServerContext& context) const {
  if (!allowed)
    return absl::PermissionDeniedError("this call is taken only on the server's --admin-listen");
  if (token.empty()) return absl::OkStatus();
  const std::string wanted = "Bearer " + token;
  const auto header = context.client_metadata().find("authorization");
  if (header == context.client_metadata().end())
    return absl::UnauthenticatedError("this call needs the server's admin token");
  if (header->second.size() == wanted.size() &&
      CRYPTO_memcmp(header->second.data(), wanted.data(), wanted.size()) == 0) {
    return absl::OkStatus();
  }
  return absl::UnauthenticatedError("the admin token is wrong");
}

}  // namespace sparch::server
