//! Whether certificates fit together, and how long they have left.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use jiff::Timestamp;
use rackem_client::Client;
use rackem_client::api::CertificateAuthority;
use rackem_proto::dial::Dialer;
use rackem_state::Digest;

use super::host::Kind;
use super::report::{Report, Status};
use crate::commands::cluster::ca;

const LONGEST_NOTICE: Duration = Duration::from_secs(90 * 86_400);

struct Certificate {
    subject: Vec<u8>,
    issuer: Vec<u8>,
    name: String,
    sha256: Digest,
    from: Timestamp,
    until: Timestamp,
}

fn parse(pem: &[u8]) -> Option<Certificate> {
    let (_, pem) = x509_parser::pem::parse_x509_pem(pem).ok()?;
    let parsed = pem.parse_x509().ok()?;
    Some(Certificate {
        subject: parsed.subject().as_raw().into(),
        issuer: parsed.issuer().as_raw().into(),
        name: parsed.subject().iter_common_name().next()?.as_str().ok()?.into(),
        sha256: Digest::of(&pem.contents),
        from: Timestamp::from_second(parsed.validity().not_before.timestamp()).ok()?,
        until: Timestamp::from_second(parsed.validity().not_after.timestamp()).ok()?,
    })
}

/// A renewal is due well before the last sixth of a certificate's life.
pub fn urgency(until: Timestamp, lifetime: Duration, now: Timestamp) -> Status {
    match Duration::try_from(until.duration_since(now)) {
        Err(_) => Status::Failed,
        Ok(left) if left < LONGEST_NOTICE.min(lifetime / 6) => Status::Warning,
        Ok(_) => Status::Ok,
    }
}

fn check_dates(report: &mut Report, check: &'static str, certificate: &Certificate, fix: &str) -> bool {
    let (Certificate { name, from, until, .. }, now) = (certificate, Timestamp::now());
    match urgency(*until, until.duration_since(*from).unsigned_abs(), now) {
        _ if now < *from => {
            report.fail(check, format_args!("that of {name} is valid only from {from}"), "set this host's clock")
        }
        Status::Failed => report.fail(check, format_args!("that of {name} expired at {until}"), fix),
        Status::Warning => report.warn(check, format_args!("that of {name} expires at {until}"), fix),
        _ => report.ok(check, format_args!("that of {name} is valid until {until}")),
    }
    (*from..*until).contains(&now)
}

/// Gives whether it can be used.
pub fn check_authority(report: &mut Report, pem: &[u8]) -> bool {
    let Some(authority) = parse(pem) else {
        report.fail("ca", "the CA's file holds no certificate", "copy ca.pem from a controller's folder");
        return false;
    };
    let name = format!("{} (SHA-256 {})", authority.name, authority.sha256);
    check_dates(report, "ca", &Certificate { name, ..authority }, "`rackem cluster rotate-ca`, before it expires")
}

/// Who may still trust an earlier CA than the cluster's.
pub fn check_rotation(report: &mut Report, client: &Client, present: &CertificateAuthority) {
    if let Some(progress) = ca::progress(present) {
        report.warn("ca", format_args!("its rotation is unfinished: {progress}"), ca::advice(present));
        return;
    }
    if !present.behind.is_empty() {
        let fix = "start their daemons, or revoke those that are gone with `rackem certificate revoke`";
        report.warn("ca", format_args!("these hosts may still trust an earlier one: {}", present.behind), fix);
    }
    if !ca::is_trusted_alone(client, present) {
        report.warn(
            "ca",
            "the client file still trusts an earlier one",
            "`rackem login`, or `rackem cluster ca --save`",
        );
    }
}

/// Gives a dialer with the daemon's identity, if that can be used.
pub fn check_folder(report: &mut Report, folder: &Path, kind: Kind) -> Option<Dialer> {
    let (renew, replace) = match kind {
        Kind::Controller => ("start the controller, which renews it", "`rackem cluster add NAME --replace` here"),
        _ => (
            "the daemon renews it while it reaches a leader; once it has expired, `rackem enrol` here",
            "`rackem enrol` here, with a token from `rackem cluster join-token --replace`",
        ),
    };
    let read = || {
        let [ca, own, key] =
            ["ca.pem", "cert.pem", "key.pem"].map(|name| rackem_disk::read_limited(&folder.join(name), 1 << 20));
        let (ca, own, key) = (ca?, own?, key?);
        let authority = parse(&ca).context("ca.pem holds no certificate")?;
        let certificate = parse(&own).context("cert.pem holds no certificate")?;
        ensure!(certificate.issuer == authority.subject, "cert.pem is from another cluster than ca.pem");
        let dialer = Dialer::new(&ca).with_identity(&own, &key);
        // This connects to nothing.
        dialer
            .endpoint("localhost:1")
            .map_err(|cause| anyhow::anyhow!("key.pem does not go with cert.pem ({cause})"))?;
        Ok((ca, certificate, dialer))
    };
    let (ca, certificate, dialer) = read().inspect_err(|error| report.fail("certificate", error, replace)).ok()?;
    (check_authority(report, &ca) & check_dates(report, "certificate", &certificate, renew)).then_some(dialer)
}
