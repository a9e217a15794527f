//! Who belongs to a job: a certificate authority of its own, and a certificate for each rank.

use std::error::Error as StdError;
use std::sync::Arc;

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer, ServerName};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::{Error, Result};

/// The version is not in here but in the hello, where a refusal can name both sides' versions.
const APPLICATION_PROTOCOL: &[u8] = b"motley";

/// The only root that a job's ranks trust.
pub(super) struct Authority(CertifiedIssuer<'static, KeyPair>);

/// What one rank needs to prove who it is and to recognise its peers.
pub(super) struct Identity {
    pub rank: usize,
    pub root: CertificateDer<'static>,
    certificate: CertificateDer<'static>,
    key: PrivateKeyDer<'static>,
}

impl Authority {
    pub fn generate() -> Result<Self> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "Motley job");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        KeyPair::generate()
            .and_then(|key| CertifiedIssuer::self_signed(params, key))
            .map(Self)
            .map_err(|cause| Error::setup("make the job's certificate authority", cause))
    }

    /// rcgen's default validity spans millennia, so a host's wrong clock does not lock it out.
    pub fn issue(&self, rank: usize) -> Result<Identity> {
        let failed = |cause| Error::setup(format!("make a certificate for rank {rank}"), cause);
        let mut params = CertificateParams::new([name_of(rank)]).map_err(failed)?;
        params.distinguished_name.push(DnType::CommonName, name_of(rank));
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let key = KeyPair::generate().map_err(failed)?;
        Ok(Identity {
            rank,
            root: self.0.der().clone(),
            certificate: params.signed_by(&key, &self.0).map_err(failed)?.into(),
            key: PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
        })
    }
}

impl Identity {
    /// TLS 1.3 settings under which both sides must show a certificate from the job's authority.
    pub fn tls(&self) -> Result<(QuicServerConfig, QuicClientConfig), Box<dyn StdError>> {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds anywhere")]
        let provider = Arc::new(CryptoProvider {
            cipher_suites: vec![
                // First because it is the fastest on CPUs with AES instructions.
                ring::cipher_suite::TLS13_AES_128_GCM_SHA256,
                ring::cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
            ],
            ..ring::default_provider()
        });
        let mut roots = RootCertStore::empty();
        roots.add(self.root.clone())?;
        let roots = Arc::new(roots);
        let chain = vec![self.certificate.clone()];

        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier.build()?)
            .with_single_cert(chain.clone(), self.key.clone_key())?;
        server.alpn_protocols = vec![APPLICATION_PROTOCOL.to_vec()];

        let mut client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, self.key.clone_key())?;
        client.alpn_protocols = vec![APPLICATION_PROTOCOL.to_vec()];

        Ok((server.try_into()?, client.try_into()?))
    }
}

/// The name in a rank's certificate. It is never looked up, and its top-level domain is reserved.
pub(super) fn name_of(rank: usize) -> String {
    format!("rank-{rank}.motley.invalid")
}

/// Whether a certificate that TLS has already verified was issued to `rank`.
pub(super) fn belongs_to(certificate: &CertificateDer<'_>, rank: usize) -> bool {
    let name = ServerName::try_from(name_of(rank)).expect("a rank's name is a valid DNS name");
    ParsedCertificate::try_from(certificate)
        .and_then(|certificate| rustls::client::verify_server_name(&certificate, &name))
        .is_ok()
}
