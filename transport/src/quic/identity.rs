//! The certificates by which nodes recognise the members of their job.
//!
//! The job has a certificate authority, whose key is derived from the secret. Each node uses that key
//! to certify a fresh key of its own, and rustls's stock verifiers check the certificates.

use std::error::Error as StdError;
use std::sync::Arc;

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose, PKCS_ED25519,
};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::Secret;

/// The ALPN name. The version is in the greeting instead, so that a refusal can name both versions.
const APPLICATION_PROTOCOL: &[u8] = b"motley";

/// The name in every node's certificate. It is never looked up, and its top-level domain is reserved.
pub(super) const NODE_NAME: &str = "node.motley.invalid";

/// What comes before an Ed25519 seed in a PKCS #8 document (RFC 8410).
const PKCS8_HEADER: [u8; 16] = [
    0x30, 0x2e, 0x02, 0x01, 0x00, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x04, 0x22, 0x04, 0x20,
];

/// What one node needs to prove that it is a member, and to recognise the others.
pub(super) struct TlsIdentity {
    pub root: CertificateDer<'static>,
    certificate: CertificateDer<'static>,
    key: PrivateKeyDer<'static>,
}

impl TlsIdentity {
    /// rcgen's default validity spans millennia, so a host's wrong clock does not lock it out.
    pub fn new(secret: &Secret) -> Result<Self, rcgen::Error> {
        let document = [&PKCS8_HEADER[..], &secret.key_for("certificate authority")].concat();
        let signer = KeyPair::from_pkcs8_der_and_sign_algo(&document.into(), &PKCS_ED25519)?;
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "Motley job");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let authority = CertifiedIssuer::self_signed(params, signer)?;

        let mut params = CertificateParams::new([NODE_NAME.to_owned()])?;
        params.distinguished_name.push(DnType::CommonName, NODE_NAME);
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let key = KeyPair::generate_for(&PKCS_ED25519)?;
        Ok(Self {
            root: authority.der().clone(),
            certificate: params.signed_by(&key, &authority)?.into(),
            key: PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
        })
    }

    /// Makes TLS 1.3 settings under which both sides must show a certificate from the job's authority.
    pub fn tls(&self) -> Result<(QuicServerConfig, QuicClientConfig), Box<dyn StdError>> {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds anywhere")]
        let provider = Arc::new(CryptoProvider {
            cipher_suites: vec![
                // AES comes first because it is the fastest on CPUs with AES instructions.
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
