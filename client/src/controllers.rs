//! Operators' calls about the controllers themselves: members, leadership and backups.

use std::fs::File;
use std::io::{Seek, Write};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use crate::api::*;
use crate::calls::rpc;
use crate::connection::{Stub, is_transient, refused};
use crate::{Client, Error, new_secret};

/// Then base64 of three lines: the secret, the controllers' addresses, and the CA's certificate.
const JOIN_PREFIX: &str = "rackem-join1_";

impl Client {
    /// A token that holds all that a new controller's host needs for [`Client::add_controller`]. For operators.
    pub async fn create_join_token(&self, lifetime: Duration) -> Result<String, Error> {
        let members = self.cluster().await?.value.controllers.into_iter().map(|controller| controller.address);
        let mut addresses: Vec<_> = members.chain(self.addresses().await).collect();
        addresses.sort();
        addresses.dedup();
        let secret = new_secret();
        let message = |request_id| CreateTokenRequest {
            request_id,
            user: "controller".into(),
            role: Role::Joiner.into(),
            sha256: Sha256::digest(&secret).to_vec(),
            lifetime: lifetime.try_into().ok(),
        };
        self.change(message, rpc!(create_token)).await?;
        let text = format!("{secret}\n{}\n{}", addresses.join(" "), String::from_utf8_lossy(self.ca()));
        Ok(format!("{JOIN_PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(text)))
    }

    /// A client that can only add a controller.
    pub fn from_join_token(token: &str) -> Result<Client, Error> {
        // Terminals and mail wrap a word this long.
        let token: String = token.split_whitespace().collect();
        let decoded = token.strip_prefix(JOIN_PREFIX).and_then(|code| BASE64_URL_SAFE_NO_PAD.decode(code).ok());
        let text = decoded.and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or_default();
        match text.splitn(3, '\n').collect::<Vec<_>>()[..] {
            [secret, addresses, ca] if ca.trim_end().ends_with("-----END CERTIFICATE-----") => {
                Client::trusting(ca.into(), &addresses.split(' ').map(String::from).collect::<Vec<_>>(), secret)
            }
            _ => Err(Error::Setup("this is not a whole token from `rackem cluster join-token`".into())),
        }
    }

    /// Makes a controller a learner. For operators and join tokens.
    pub async fn add_controller(&self, request: AddControllerRequest) -> Result<AddControllerResponse, Error> {
        self.call(request, rpc!(add_controller)).await
    }

    /// Removes a controller, which then stops. Gives whether this call found it a member. For operators.
    pub async fn remove_controller(&self, name: &str) -> Result<bool, Error> {
        Ok(self.call(RemoveControllerRequest { name: name.into() }, rpc!(remove_controller)).await?.removed)
    }

    /// Moves leadership to this controller, or to any other, and gives the new leader's name. For operators.
    pub async fn transfer_leadership(&self, to: Option<&str>) -> Result<String, Error> {
        // With the present leader named, a retry does not move it twice.
        let from = if to.is_some() { None } else { self.cluster().await?.value.leader };
        let request = TransferLeadershipRequest { to: to.unwrap_or_default().into(), from: from.unwrap_or_default() };
        Ok(self.call(request, rpc!(transfer_leadership)).await?.leader)
    }

    /// Replaces the file's contents with a backup, and starts over after a failover. For operators.
    pub async fn backup(&self, file: &mut File) -> Result<(), Error> {
        let (start, unwritable) = (Instant::now(), |error| Error::Setup(format!("cannot write the backup: {error}")));
        loop {
            let mut chunks = self.call(BackupRequest {}, rpc!(backup)).await?;
            file.set_len(0).and_then(|()| file.rewind()).map_err(unwritable)?;
            let status = loop {
                match chunks.message().await {
                    Ok(Some(chunk)) => file.write_all(&chunk.data).map_err(unwritable)?,
                    Ok(None) => return Ok(()),
                    Err(status) => break status,
                }
            };
            if !is_transient(&status) {
                return Err(refused(&status));
            }
            if start.elapsed() > self.patience() {
                return Err(Error::Unavailable(status.message().to_owned()));
            }
        }
    }
}
