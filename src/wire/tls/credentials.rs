//! Our own certificates, the roots that we trust, and what we require of a peer's certificate.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::pki_types::{CertificateDer, TrustAnchor, UnixTime};
use rustls::sign::CertifiedKey;
use webpki::{EndEntityCert, KeyUsage};
use x509_parser::extensions::GeneralName;

use super::provider;
use crate::identity::{ServiceName, SpiffeId};
use crate::read::pem::{certificates, with_key};

#[derive(Clone, Debug)]
pub struct Credentials {
    roots: Vec<TrustAnchor<'static>>,
    /// Never empty. We call out under the first.
    leaves: Vec<Leaf>,
}

#[derive(Clone, Debug)]
pub struct Leaf {
    pub id: SpiffeId,
    pub not_before: SystemTime,
    pub not_after: SystemTime,
    pub(super) key: Arc<CertifiedKey>,
}

/// A chain that has been verified.
#[derive(Clone, Debug)]
pub struct PeerCertificate {
    pub id: SpiffeId,
    pub not_after: SystemTime,
    chain: Vec<CertificateDer<'static>>,
    role: Role,
    verified_at: SystemTime,
}

/// The end of a connection at which a certificate is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Client,
    Server,
}

#[derive(Debug, thiserror::Error)]
pub enum InvalidCredentials {
    #[error("the roots are not usable: {0}")]
    Roots(String),
    #[error("the certificate is not usable: {0}")]
    Certificate(String),
    #[error("the key is not usable: {0}")]
    Key(String),
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Untrusted(pub(super) String);

impl Credentials {
    pub fn from_pem(roots: &[u8], chain: &[u8], key: &[u8]) -> Result<Self, InvalidCredentials> {
        // A process's first random byte costs tens of milliseconds, which would stall a worker in its first handshake.
        let _ = provider().secure_random.fill(&mut [0]);
        let anchor = |root| webpki::anchor_from_trusted_cert(root).map(|anchor| anchor.to_owned());
        let roots = certificates(roots).map_err(InvalidCredentials::Roots)?;
        let roots = roots.iter().map(anchor).collect::<Result<_, _>>();
        let roots = roots.map_err(|error| InvalidCredentials::Roots(error.to_string()))?;
        Ok(Self { roots, leaves: vec![Leaf::from_pem(chain, key)?] })
    }

    /// Adds a certificate for callers that ask for another of this instance's services.
    pub fn with_leaf(mut self, leaf: Leaf) -> Self {
        self.leaves.push(leaf);
        self
    }

    pub fn own(&self) -> &Leaf {
        &self.leaves[0]
    }

    pub fn leaves(&self) -> &[Leaf] {
        &self.leaves
    }

    pub fn leaf_for(&self, service: &ServiceName) -> Option<&Leaf> {
        self.leaves.iter().find(|leaf| leaf.id.service == *service)
    }

    /// The leaf that a server name in Consul's form asks for, else our first.
    pub(super) fn leaf_for_sni(&self, sni: Option<&str>) -> &Leaf {
        let Some(sni) = sni else { return self.own() };
        let names = |leaf: &&Leaf| {
            sni.strip_suffix(&leaf.id.sni("")).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        self.leaves.iter().find(names).unwrap_or(self.own())
    }

    /// What a peer with the same roots would hold against our own certificates.
    pub fn self_check(&self, now: SystemTime) -> Result<(), Untrusted> {
        self.leaves.iter().try_for_each(|leaf| self.verify(&leaf.key.cert, Role::Server, now).map(drop))
    }

    /// Requires a path to one of our roots, and exactly one SPIFFE ID, of our own mesh.
    pub fn verify(&self, chain: &[CertificateDer], role: Role, now: SystemTime) -> Result<PeerCertificate, Untrusted> {
        let (leaf, intermediates) = chain.split_first().ok_or_else(|| Untrusted("no certificate".into()))?;
        let usage = if role == Role::Client { KeyUsage::client_auth() } else { KeyUsage::server_auth() };
        let time = UnixTime::since_unix_epoch(now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default());
        let algorithms = provider().signature_verification_algorithms.all;
        let certificate = EndEntityCert::try_from(leaf)?;
        certificate.verify_for_usage(algorithms, &self.roots, intermediates, time, usage, None, None)?;
        let peer = PeerCertificate::of_verified(chain, role, now)?;
        let own = &self.own().id;
        if (&peer.id.trust_domain, &peer.id.partition) != (&own.trust_domain, &own.partition) {
            return Err(Untrusted(format!("{} is outside the trust domain or partition of {own}", peer.id)));
        }
        Ok(peer)
    }

    /// Whether a certificate that was accepted earlier would have been under the present roots.
    pub fn still_trusts(&self, peer: &PeerCertificate) -> Result<(), Untrusted> {
        self.verify(&peer.chain, peer.role, peer.verified_at).map(drop)
    }

    pub fn has_same_roots(&self, other: &Self) -> bool {
        self.roots == other.roots
    }
}

impl Leaf {
    pub fn from_pem(chain: &[u8], key: &[u8]) -> Result<Self, InvalidCredentials> {
        let chain = certificates(chain).map_err(InvalidCredentials::Certificate)?;
        let (id, [not_before, not_after]) =
            describe(&chain[0]).map_err(|error| InvalidCredentials::Certificate(error.0))?;
        Ok(Self { id, not_before, not_after, key: with_key(chain, key).map_err(InvalidCredentials::Key)? })
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.key.cert == other.key.cert
    }
}

impl PeerCertificate {
    pub(super) fn of_verified(chain: &[CertificateDer], role: Role, now: SystemTime) -> Result<Self, Untrusted> {
        let (id, [_, not_after]) = describe(chain.first().ok_or_else(|| Untrusted("no certificate".into()))?)?;
        let chain = chain.iter().map(|certificate| certificate.clone().into_owned()).collect();
        Ok(Self { id, not_after, chain, role, verified_at: now })
    }

    /// The SHA-256 of the leaf, in hex.
    pub fn fingerprint(&self) -> String {
        let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &self.chain[0]);
        digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

/// The one SPIFFE ID of a certificate, and its start and end.
fn describe(der: &[u8]) -> Result<(SpiffeId, [SystemTime; 2]), Untrusted> {
    let unreadable = |error: &dyn std::error::Error| Untrusted(error.to_string());
    let (_, certificate) = x509_parser::parse_x509_certificate(der).map_err(|error| unreadable(&error))?;
    let names = certificate.subject_alternative_name().map_err(|error| unreadable(&error))?;
    let names = names.iter().flat_map(|names| &names.value.general_names);
    let uris: Vec<&str> =
        names.filter_map(|name| if let GeneralName::URI(uri) = name { Some(*uri) } else { None }).collect();
    let [uri] = uris[..] else {
        return Err(Untrusted(format!("it has {} URI names, and needs exactly one: its SPIFFE ID", uris.len())));
    };
    let validity = [certificate.validity().not_before, certificate.validity().not_after]
        .map(|time| SystemTime::UNIX_EPOCH + Duration::from_secs(time.timestamp().try_into().unwrap_or(0)));
    Ok((uri.parse().map_err(|error| unreadable(&error))?, validity))
}

impl From<webpki::Error> for Untrusted {
    fn from(error: webpki::Error) -> Self {
        let clock = |time: UnixTime| {
            let time = time::OffsetDateTime::from_unix_timestamp(time.as_secs() as i64).ok();
            time.and_then(|time| time.format(&time::format_description::well_known::Rfc3339).ok()).unwrap_or_default()
        };
        Self(match error {
            webpki::Error::CertExpired { time, not_after } => {
                format!("the certificate expired at {}, and it is now {}", clock(not_after), clock(time))
            }
            webpki::Error::CertNotValidYet { time, not_before } => {
                format!("the certificate is valid from {}, and it is now {}", clock(not_before), clock(time))
            }
            webpki::Error::UnknownIssuer | webpki::Error::InvalidSignatureForPublicKey => {
                "the certificate was not issued by a root of this mesh".into()
            }
            webpki::Error::CaUsedAsEndEntity => "the certificate is a CA's; a service's needs CA:FALSE".into(),
            other => format!("the certificate is invalid ({other})"),
        })
    }
}
