//! The cluster's certificate authority, and who a certificate says that its holder is.
//!
//! The subject's unit is the role and its common name is the name. Only a controller's certificate
//! is good for serving, so a node cannot pass for one.

use std::net::IpAddr;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use rackem_proto::dial::{CONTROLLER_NAME, Dialer};
use rackem_proto::store as pb;
use rackem_state::{Access, Digest, Host, HostKind, NodeName, Span, Time};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData, SerialNumber, SubjectPublicKeyInfo,
};
use tonic::transport::server::{TcpConnectInfo, TlsConnectInfo};
use x509_parser::extensions::GeneralName;

use rackem_store::unix_ms;

const DAY: Duration = Duration::from_secs(86_400);
/// Of what does not renew itself: an authority, and a topology service's certificate.
const LONG_LIFETIME: Span = Span::days(3_650);
/// How many rotations a host or a client may miss and still recognise the controllers. webpki follows at most 6.
const LONGEST_CHAIN: usize = 4;
const AUTHORITY: &str = "authority";
const CONTROLLER: &str = "controller";
const NODE: &str = "node";
const LOGIN: &str = "login";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Holder {
    Controller,
    Host(Host),
}

/// What a certificate says.
#[derive(Debug, Clone)]
pub struct Claims {
    /// `None` for an authority or a topology service.
    pub holder: Option<Holder>,
    pub name: String,
    /// The host names and addresses that it may serve.
    serves: Vec<String>,
    /// A SubjectPublicKeyInfo.
    pub public_key: Vec<u8>,
    begins_at: Time,
    pub expires_at: Time,
}

impl Claims {
    /// Of the certificate that TLS verified on this connection, if it showed one.
    pub fn shown(extensions: &http::Extensions) -> Option<Claims> {
        Claims::from_der(extensions.get::<TlsConnectInfo<TcpConnectInfo>>()?.peer_certs()?.first()?)
    }

    pub fn from_pem(pem: &[u8]) -> Option<Claims> {
        Claims::from_der(&x509_parser::pem::parse_x509_pem(pem).ok()?.1.contents)
    }

    fn from_der(der: &[u8]) -> Option<Claims> {
        let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
        let (subject, validity) = (certificate.subject(), certificate.validity());
        let name = subject.iter_common_name().next()?.as_str().ok()?.to_owned();
        let host = |kind| Some(Holder::Host(Host { kind, name: name.parse().ok()? }));
        let holder = match subject.iter_organizational_unit().next().and_then(|unit| unit.as_str().ok()) {
            Some(CONTROLLER) => Some(Holder::Controller),
            Some(NODE) => host(HostKind::Node),
            Some(LOGIN) => host(HostKind::Login),
            _ => None,
        };
        let others = certificate.subject_alternative_name().ok()?;
        let serves = others.iter().flat_map(|others| &others.value.general_names).filter_map(|other| match *other {
            GeneralName::DNSName(name) => Some(name.to_owned()),
            GeneralName::IPAddress(bytes) => {
                let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
                v4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok().map(|address| address.to_string())
            }
            _ => None,
        });
        let [begins_at, expires_at] =
            [validity.not_before, validity.not_after].map(|at| Time(at.timestamp().max(0) as u64 * 1_000));
        let public_key = certificate.public_key().raw.to_vec();
        Some(Claims { holder, name, serves: serves.collect(), public_key, begins_at, expires_at })
    }

    pub fn key(&self) -> Digest {
        Digest::of(&self.public_key)
    }

    /// Whether a third of the lifetime is spent, or the lifetime has been shortened since it was issued.
    pub fn is_due(&self, now: Time, lifetime: Span) -> bool {
        !(lifetime.0 / 3 * 2..lifetime.0 + lifetime.0 / 3).contains(&self.expires_at.since(now).0)
    }
}

/// The SHA-256 of the first certificate in this PEM, as `openssl x509 -fingerprint -sha256` gives it.
pub fn fingerprint(pem: &[u8]) -> Option<Digest> {
    Some(Digest::of(&x509_parser::pem::parse_x509_pem(pem).ok()?.1.contents))
}

/// Whether two CAs are of one cluster. Their name has the cluster's id, and a rotation keeps it.
pub fn is_same_cluster(ca: &[u8], other: &[u8]) -> bool {
    Claims::from_pem(ca).zip(Claims::from_pem(other)).is_some_and(|(ca, other)| ca.name == other.name)
}

/// The default follows from the key, which may be in several certificates.
fn random_serial() -> SerialNumber {
    (rand::random::<u128>() >> 1).to_be_bytes().to_vec().into()
}

/// When a certificate ends that is made with no cluster to ask. Its holder renews it if the cluster wants another span.
fn first_expiry() -> Time {
    Time(unix_ms()) + Access::default().certificate_lifetime
}

/// P-256, because a handshake with rcgen's default, P-384, costs many times as much.
pub fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

fn wall_clock(time: Time) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(time.0)
}

/// What one process needs for TLS, as PEM.
pub struct Credentials {
    pub ca: Vec<u8>,
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
}

impl Credentials {
    const FILES: [&str; 3] = ["ca.pem", "key.pem", "cert.pem"];

    pub fn load(folder: &Path) -> anyhow::Result<Credentials> {
        let [ca, key, certificate] = Self::FILES.map(|name| rackem_disk::read_limited(&folder.join(name), 1 << 20));
        Ok(Credentials { ca: ca?, certificate: certificate?, key: key? })
    }

    /// The name in the certificate.
    pub fn name(&self) -> Option<String> {
        Some(Claims::from_pem(&self.certificate)?.name)
    }

    pub fn dialer(&self) -> Dialer {
        Dialer::new(&self.ca).with_identity(&self.certificate, &self.key)
    }

    /// The certificate goes last, so a folder that has it is complete.
    pub fn save(&self, folder: &Path) -> anyhow::Result<()> {
        rackem_disk::private_folder(folder)?;
        for (name, bytes) in Self::FILES.into_iter().zip([&self.ca, &self.key, &self.certificate]) {
            rackem_disk::replace(&folder.join(name), rackem_disk::Survive::PowerCut, bytes)?;
        }
        Ok(())
    }
}

pub struct Authority {
    pub certificate: String,
    issuer: Issuer<'static, KeyPair>,
    /// Leads from this CA to the earlier ones, the newest first. Controllers show it after their own certificate.
    chain: Vec<String>,
    earlier_keys: Vec<pb::EarlierKey>,
}

fn parameters(unit: &str, name: &str, hosts: Vec<String>) -> anyhow::Result<CertificateParams> {
    let mut parameters = CertificateParams::new(hosts)?;
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::OrganizationalUnitName, unit);
    parameters.distinguished_name.push(DnType::CommonName, name);
    Ok(parameters)
}

impl Authority {
    pub fn create(cluster_id: &str) -> anyhow::Result<Authority> {
        let mut parameters = parameters(AUTHORITY, &format!("rackem {cluster_id}"), Vec::new())?;
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        // Backdated, for hosts whose clocks are behind.
        parameters.not_before = (SystemTime::now() - DAY).into();
        parameters.not_after = wall_clock(Time(unix_ms()) + LONG_LIFETIME).into();
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = new_key()?;
        let certificate = parameters.self_signed(&key)?.pem();
        Ok(Authority { certificate, issuer: Issuer::new(parameters, key), chain: Vec::new(), earlier_keys: Vec::new() })
    }

    /// A CA with a new key. This one vouches for it, and it does not vouch for this one.
    pub fn successor(&self, own_generation: u32) -> anyhow::Result<Authority> {
        let own = self.claims()?;
        // A first CA allows no other below it, but a link with the same name does not count (RFC 5280, 4.2.1.9).
        let mut parameters = parameters(AUTHORITY, &own.name, Vec::new())?;
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        parameters.not_before = wall_clock(own.begins_at).into();
        parameters.not_after = wall_clock(Time(unix_ms()) + LONG_LIFETIME).into();
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = new_key()?;
        let certificate = parameters.self_signed(&key)?.pem();

        let mut link = parameters.clone();
        link.serial_number = Some(random_serial());
        link.use_authority_key_identifier_extension = true;
        let mut chain = vec![link.signed_by(&key, &self.issuer)?.pem()];
        chain.extend(self.chain.iter().take(LONGEST_CHAIN - 1).cloned());

        let mut earlier_keys = self.earlier_keys.clone();
        let sha256 = Digest::of(self.key().as_bytes()).0.to_vec().into();
        earlier_keys.push(pb::EarlierKey { generation: own_generation, sha256 });
        Ok(Authority { certificate, issuer: Issuer::new(parameters, key), chain, earlier_keys })
    }

    /// The SHA-256 of an earlier CA's key.
    pub fn earlier_key(&self, generation: u32) -> Option<&[u8]> {
        self.earlier_keys.iter().find(|earlier| earlier.generation == generation).map(|earlier| &earlier.sha256[..])
    }

    /// With its key.
    pub fn to_wire(&self) -> pb::Authority {
        pb::Authority {
            certificate: self.certificate.clone(),
            key: self.key(),
            chain: self.chain.clone(),
            earlier_keys: self.earlier_keys.clone(),
        }
    }

    pub fn from_wire(wire: pb::Authority) -> anyhow::Result<Authority> {
        let authority = Authority {
            chain: wire.chain,
            earlier_keys: wire.earlier_keys,
            ..Authority::from_pem(wire.certificate, &wire.key)?
        };
        let is_whole = authority.claims()?.public_key == authority.issuer.key().subject_public_key_info();
        anyhow::ensure!(is_whole, "the CA's key does not go with its certificate");
        Ok(authority)
    }

    fn claims(&self) -> anyhow::Result<Claims> {
        Claims::from_pem(self.certificate.as_bytes()).context("ca.pem is not a certificate")
    }

    pub fn fingerprint(&self) -> Digest {
        // Every way to make one has parsed the certificate.
        fingerprint(self.certificate.as_bytes()).unwrap_or_default()
    }

    /// Whether this key signed the first certificate in the PEM.
    pub fn has_issued(&self, certificate: &[u8]) -> bool {
        let verify = || {
            let (_, own) = x509_parser::pem::parse_x509_pem(self.certificate.as_bytes()).ok()?;
            let (_, other) = x509_parser::pem::parse_x509_pem(certificate).ok()?;
            let (own, other) = (own.parse_x509().ok()?, other.parse_x509().ok()?);
            other.verify_signature(Some(own.public_key())).ok()
        };
        verify().is_some()
    }

    pub fn from_pem(certificate: String, key: &str) -> anyhow::Result<Authority> {
        let issuer = Issuer::from_ca_cert_pem(&certificate, KeyPair::from_pem(key).context("the CA's key")?)?;
        Ok(Authority { certificate, issuer, chain: Vec::new(), earlier_keys: Vec::new() })
    }

    /// From `ca.pem` and `ca.key` in this folder.
    pub fn load(folder: &Path) -> anyhow::Result<Authority> {
        let read =
            |name| Ok::<_, anyhow::Error>(String::from_utf8(rackem_disk::read_limited(&folder.join(name), 1 << 20)?)?);
        Authority::from_pem(read("ca.pem")?, &read("ca.key")?)
    }

    pub fn save(&self, folder: &Path) -> anyhow::Result<()> {
        rackem_disk::private_folder(folder)?;
        rackem_disk::replace(&folder.join("ca.key"), rackem_disk::Survive::PowerCut, self.key().as_bytes())?;
        Ok(rackem_disk::replace(&folder.join("ca.pem"), rackem_disk::Survive::PowerCut, self.certificate.as_bytes())?)
    }

    pub fn key(&self) -> String {
        self.issuer.key().serialize_pem()
    }

    /// `host` is for tools that check the address that they dialled.
    pub fn controller(&self, name: &str, host: &str) -> anyhow::Result<Credentials> {
        self.with_new_key(parameters(CONTROLLER, name, vec![CONTROLLER_NAME.into(), host.into()])?, first_expiry())
    }

    /// For the same controller, with another key.
    pub fn rekey(&self, old: &Claims) -> anyhow::Result<Credentials> {
        self.with_new_key(parameters(CONTROLLER, &old.name, old.serves.clone())?, first_expiry())
    }

    /// For a topology service, which has an authority of its own.
    pub fn service(&self, hosts: Vec<String>) -> anyhow::Result<Credentials> {
        self.with_new_key(parameters("service", "topology", hosts)?, Time(unix_ms()) + LONG_LIFETIME)
    }

    pub fn node(&self, name: &NodeName) -> anyhow::Result<Credentials> {
        self.with_new_key(parameters(NODE, name.as_str(), Vec::new())?, first_expiry())
    }

    /// A certificate for a key that its host keeps, as PEM.
    pub fn certify(&self, host: &Host, public_key: &[u8], expires_at: Time) -> anyhow::Result<String> {
        let unit = if host.kind == HostKind::Node { NODE } else { LOGIN };
        self.sign(parameters(unit, host.name.as_str(), Vec::new())?, &read_public_key(public_key)?, expires_at)
    }

    /// The same certificate with another end.
    pub fn renew(&self, old: &Claims, expires_at: Time) -> anyhow::Result<String> {
        match old.holder.as_ref().context("the certificate is not that of a controller, a node or a login host")? {
            Holder::Host(host) => self.certify(host, &old.public_key, expires_at),
            Holder::Controller => {
                let parameters = parameters(CONTROLLER, &old.name, old.serves.clone())?;
                self.sign(parameters, &read_public_key(&old.public_key)?, expires_at)
            }
        }
    }

    /// For a node's folder whose daemon has not run for too long.
    pub fn revive(&self, certificate: &[u8]) -> anyhow::Result<Option<String>> {
        let expired = Claims::from_pem(certificate).filter(|old| old.expires_at <= Time(unix_ms()));
        expired.map(|old| self.renew(&old, first_expiry())).transpose()
    }

    fn with_new_key(&self, parameters: CertificateParams, expires_at: Time) -> anyhow::Result<Credentials> {
        let key = new_key()?;
        Ok(Credentials {
            ca: self.certificate.clone().into_bytes(),
            certificate: self.sign(parameters, &key, expires_at)?.into_bytes(),
            key: key.serialize_pem().into_bytes(),
        })
    }

    fn sign(&self, mut parameters: CertificateParams, key: &impl PublicKeyData, end: Time) -> anyhow::Result<String> {
        let own = self.claims()?;
        // No host's clock is so far behind that it sees a renewal as not yet valid.
        (parameters.not_before, parameters.not_after) = (wall_clock(own.begins_at).into(), wall_clock(end).into());
        parameters.serial_number = Some(random_serial());
        let serves = (!parameters.subject_alt_names.is_empty()).then_some(ExtendedKeyUsagePurpose::ServerAuth);
        let chain = if serves.is_some() { self.chain.concat() } else { String::new() };
        parameters.extended_key_usages.extend(serves.into_iter().chain([ExtendedKeyUsagePurpose::ClientAuth]));
        parameters.key_usages.push(KeyUsagePurpose::DigitalSignature);
        parameters.use_authority_key_identifier_extension = true;
        Ok(parameters.signed_by(key, &self.issuer)?.pem() + &chain)
    }
}

pub fn read_public_key(der: &[u8]) -> anyhow::Result<SubjectPublicKeyInfo> {
    anyhow::ensure!(der.len() <= 2_048, "a public key can have at most 2,048 bytes");
    SubjectPublicKeyInfo::from_der(der).context("the public key is not a SubjectPublicKeyInfo of a known algorithm")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_renewal_changes_only_the_end() {
        let authority = Authority::create("test").unwrap();
        let made = [authority.controller("c1", "::1").unwrap(), authority.node(&"n1".parse().unwrap()).unwrap()];
        for credentials in made {
            let old = Claims::from_pem(&credentials.certificate).unwrap();
            let new = Claims::from_pem(authority.renew(&old, Time(9_000)).unwrap().as_bytes()).unwrap();
            assert_eq!(format!("{new:?}"), format!("{:?}", Claims { expires_at: Time(9_000), ..old }));
            assert!(authority.revive(&credentials.certificate).unwrap().is_none());
            let expired = authority.renew(&new, Time(9_000)).unwrap();
            let revived = Claims::from_pem(authority.revive(expired.as_bytes()).unwrap().unwrap().as_bytes()).unwrap();
            assert!(revived.expires_at > Time(unix_ms()) && revived.key() == new.key());
        }
    }

    #[test]
    fn a_certificate_is_due_after_a_third_of_its_life_or_when_lives_are_shortened() {
        let ca = Claims::from_pem(Authority::create("test").unwrap().certificate.as_bytes()).unwrap();
        let made = Claims { expires_at: Time(0) + Span::days(90), ..ca };
        let is_due = |age, lifetime| made.is_due(Time(0) + Span::days(age), Span::days(lifetime));
        assert_eq!([0, 29, 31, 100].map(|age| is_due(age, 90)), [false, false, true, true]);
        assert_eq!([30, 80, 365].map(|lifetime| is_due(0, lifetime)), [true, false, true]);
    }
}
