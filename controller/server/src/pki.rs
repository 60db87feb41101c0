//! The cluster's certificate authority, and who a certificate says that its holder is.
//!
//! The subject's unit is the role and its common name is the name. Only a controller's certificate
//! is good for serving, so a node cannot pass for one.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use rackem_proto::dial::{CONTROLLER_NAME, Dialer};
use rackem_state::NodeName;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use tonic::transport::server::{TcpConnectInfo, TlsConnectInfo};

const DAY: Duration = Duration::from_secs(86_400);
const LIFETIME_DAYS: u32 = 3_650;
const CONTROLLER: &str = "controller";
const NODE: &str = "node";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Holder {
    Controller,
    Node(NodeName),
}

/// The holder of the certificate that TLS verified on this connection, if it showed one.
pub fn holder(extensions: &http::Extensions) -> Option<Holder> {
    let chain = extensions.get::<TlsConnectInfo<TcpConnectInfo>>()?.peer_certs()?;
    let (_, certificate) = x509_parser::parse_x509_certificate(chain.first()?).ok()?;
    let subject = certificate.subject();
    match subject.iter_organizational_unit().next()?.as_str().ok()? {
        CONTROLLER => Some(Holder::Controller),
        NODE => subject.iter_common_name().next()?.as_str().ok()?.parse().ok().map(Holder::Node),
        _ => None,
    }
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
        let (_, pem) = x509_parser::pem::parse_x509_pem(&self.certificate).ok()?;
        Some(pem.parse_x509().ok()?.subject().iter_common_name().next()?.as_str().ok()?.to_owned())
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
}

fn parameters(unit: &str, name: &str, hosts: Vec<String>) -> anyhow::Result<CertificateParams> {
    let mut parameters = CertificateParams::new(hosts)?;
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::OrganizationalUnitName, unit);
    parameters.distinguished_name.push(DnType::CommonName, name);
    // Backdated, for hosts whose clocks are behind.
    parameters.not_before = (SystemTime::now() - DAY).into();
    parameters.not_after = (SystemTime::now() + DAY * LIFETIME_DAYS).into();
    Ok(parameters)
}

impl Authority {
    pub fn create(cluster_id: &str) -> anyhow::Result<Authority> {
        let mut parameters = parameters("authority", &format!("rackem {cluster_id}"), Vec::new())?;
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::generate()?;
        Ok(Authority { certificate: parameters.self_signed(&key)?.pem(), issuer: Issuer::new(parameters, key) })
    }

    pub fn from_pem(certificate: String, key: &str) -> anyhow::Result<Authority> {
        let issuer = Issuer::from_ca_cert_pem(&certificate, KeyPair::from_pem(key).context("the CA's key")?)?;
        Ok(Authority { certificate, issuer })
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
        let mut parameters = parameters(CONTROLLER, name, vec![CONTROLLER_NAME.into(), host.into()])?;
        parameters.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        self.issue(parameters)
    }

    /// For a topology service, which has an authority of its own.
    pub fn service(&self, hosts: Vec<String>) -> anyhow::Result<Credentials> {
        let mut parameters = parameters("service", "topology", hosts)?;
        parameters.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        self.issue(parameters)
    }

    pub fn node(&self, name: &NodeName) -> anyhow::Result<Credentials> {
        self.issue(parameters(NODE, name.as_str(), Vec::new())?)
    }

    fn issue(&self, mut parameters: CertificateParams) -> anyhow::Result<Credentials> {
        parameters.extended_key_usages.push(ExtendedKeyUsagePurpose::ClientAuth);
        parameters.key_usages.push(KeyUsagePurpose::DigitalSignature);
        parameters.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let certificate = parameters.signed_by(&key, &self.issuer)?.pem().into_bytes();
        Ok(Credentials {
            ca: self.certificate.clone().into_bytes(),
            certificate,
            key: key.serialize_pem().into_bytes(),
        })
    }
}
