//! A controller's own keys and the CAs that its ports trust, kept in step with the state and with the calendar.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, ensure};
use rackem_disk::Survive;
use rackem_proto::dial::Dialer;
use rackem_setup::Keyring;
use rackem_setup::pki::{Authority, Claims, Credentials};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};

use super::hosts;
use crate::controller::Controller;
use crate::ports::connection::Gate;
use crate::ports::tls::Shown;

const INTERVAL: Duration = Duration::from_secs(1);
const AFTER_FAILURE: Duration = Duration::from_secs(10);

pub struct Keys {
    /// As the folder and the ports have it. `None` while the folder lacks the CA's key.
    held: watch::Sender<Option<Keyring>>,
    /// Locked for the whole of a change.
    own: Mutex<Credentials>,
    pub shown: Arc<Shown>,
    pub peer_gate: watch::Sender<Gate>,
    pub api_gate: watch::Sender<Gate>,
}

impl Keys {
    /// Finishes any change of the folder that a crash has interrupted.
    pub fn open(folder: &Path) -> anyhow::Result<Keys> {
        let (held, own) = if Keyring::is_in(folder) {
            let keyring = Keyring::load(folder)?;
            let own = keyring.install(folder)?;
            (Some(keyring), own)
        } else {
            let keyring = Keyring::load(folder).inspect_err(|error| {
                tracing::warn!(
                    "while this controller leads, jobs get no token, so srun needs a client file: {error:#}"
                );
            });
            (keyring.ok(), Credentials::load(folder)?)
        };
        let unusable = "cert.pem, key.pem or ca.pem cannot be used";
        let shown = Shown::new(&own.certificate, &own.key).context(unusable)?;
        Ok(Keys {
            held: watch::Sender::new(held),
            peer_gate: watch::Sender::new(shown.for_grpc(&own.ca, false).context(unusable)?),
            api_gate: watch::Sender::new(shown.for_grpc(&own.ca, true).context(unusable)?),
            own: Mutex::new(own),
            shown,
        })
    }

    pub fn held(&self) -> Option<Keyring> {
        self.held.borrow().clone()
    }

    pub fn dialer(&self) -> Dialer {
        self.own().dialer()
    }

    fn own(&self) -> MutexGuard<'_, Credentials> {
        self.own.lock().expect("a panic stops the process")
    }
}

/// Makes the ports and the calls to peers use `new`.
fn take_up(controller: &Controller, own: &mut Credentials, new: Credentials) -> anyhow::Result<()> {
    let keys = &controller.keys;
    if (&new.ca, &new.certificate) == (&own.ca, &own.certificate) {
        return Ok(());
    }
    keys.shown.replace(&new.certificate, &new.key)?;
    if new.ca != own.ca {
        keys.peer_gate.send_replace(keys.shown.for_grpc(&new.ca, false)?);
        keys.api_gate.send_replace(keys.shown.for_grpc(&new.ca, true)?);
    }
    controller.peers.dial_with(new.dialer());
    *own = new;
    Ok(())
}

/// The new keyring is published last, because the leader takes that to mean that the folder and the ports have it.
fn change(controller: &Controller, edit: impl FnOnce(Keyring) -> Keyring) -> anyhow::Result<()> {
    let mut own = controller.keys.own();
    let old = controller.keys.held().map_or_else(|| Keyring::load(controller.folder()), Ok)?;
    let (was, new) = (old.stage(), edit(old));
    let stage = new.stage();
    if stage != was {
        take_up(controller, &mut own, new.install(controller.folder())?)?;
        tracing::info!(phase = stage.phase.word(), ca = %new.serving().fingerprint(), "rotation of the CA followed");
    }
    controller.keys.held.send_replace(Some(new));
    Ok(())
}

/// Takes a rotation's new CA, if it is the one that this controller's own state names. It blocks.
pub fn accept(controller: &Controller, next: Authority) -> anyhow::Result<()> {
    let state = controller.state();
    let rotation = state.ca_rotation().context("no rotation of the CA is known here yet")?;
    ensure!(rotation.fingerprint == Some(next.fingerprint()), "the log names another CA");
    change(controller, |keyring| keyring.with_next(rotation.stage.generation, next))
}

/// A controller has the CA's key, so it needs no leader for this, even when its certificate has expired.
fn renew_if_due(controller: &Controller) -> anyhow::Result<()> {
    let (mut own, lifetime) = (controller.keys.own(), controller.state().config().access.certificate_lifetime);
    let due = Claims::from_pem(&own.certificate).filter(|claims| claims.is_due(controller.now(), lifetime));
    let Some(claims) = due else { return Ok(()) };
    let keyring = controller.keys.held().context("it lacks the CA's key; copy `secrets/ca.key` to it")?;
    let certificate = keyring.serving().renew(&claims, hosts::expiry(controller))?.into_bytes();
    rackem_disk::replace(&controller.folder().join("cert.pem"), Survive::PowerCut, &certificate)?;
    let new = Credentials { certificate, ca: own.ca.clone(), key: own.key.clone() };
    take_up(controller, &mut own, new)?;
    tracing::info!("certificate renewed");
    Ok(())
}

pub async fn keep_fresh(controller: Arc<Controller>) {
    let mut states = controller.states.clone();
    loop {
        let stage = controller.state().ca_stage();
        let kept = block_in_place(|| {
            let followed = change(&controller, |keyring| keyring.advanced(stage));
            // A controller that lacks the first CA's key has said so as it started.
            if stage.generation > 0 {
                followed?;
            }
            renew_if_due(&controller)
        });
        if let Err(error) = kept {
            tracing::error!("cannot renew this controller's certificate: {error:#}");
            sleep(AFTER_FAILURE).await;
        }
        let _ = timeout(INTERVAL, states.wait_for(|state| state.ca_stage() != stage)).await;
    }
}
