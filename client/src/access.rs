//! Calls about tokens, enrolment and certificates.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use sha2::{Digest, Sha256};

use crate::api::*;
use crate::calls::rpc;
use crate::connection::Stub;
use crate::{Client, Error, Read};

/// Then base64 of three lines: the secret, the controllers' addresses, and the CA's certificate.
const JOIN_PREFIX: &str = "rackem-join1_";

/// How long a new token lasts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lifetime {
    /// The cluster's `token_lifetime`.
    #[default]
    Usual,
    /// This long.
    For(Duration),
    /// Until it is revoked.
    Unlimited,
}

/// A random secret for [`Client::create_token`].
pub fn new_secret() -> String {
    format!("rackem_{}", hex::encode(rand::random::<[u8; 24]>()))
}

impl Client {
    async fn register(&self, secret: &str, lifetime: Lifetime, rest: CreateTokenRequest) -> Result<String, Error> {
        let (sha256, never_expires) = (Sha256::digest(secret).to_vec(), lifetime == Lifetime::Unlimited);
        let lifetime = match lifetime {
            Lifetime::For(span) => Some(span.try_into().map_err(|_| Error::Setup("the lifetime is too long".into()))?),
            Lifetime::Usual | Lifetime::Unlimited => None,
        };
        let message = |request_id| CreateTokenRequest { request_id, sha256, lifetime, never_expires, ..rest };
        Ok(self.change(message, rpc!(create_token)).await?.id)
    }

    /// Makes `secret` a token, and gives its id. Only its hash is sent. For operators.
    pub async fn create_token(
        &self,
        secret: &str,
        user: &str,
        role: Role,
        lifetime: Lifetime,
    ) -> Result<String, Error> {
        let rest = CreateTokenRequest { user: user.into(), role: role.into(), ..Default::default() };
        self.register(secret, lifetime, rest).await
    }

    /// Every token, without its secret. For operators.
    pub async fn tokens(&self) -> Result<Read<Vec<Token>>, Error> {
        Self::pages(|page_token| async move {
            let page =
                self.read(ListTokensRequest { page_size: 0, page_token }, rpc!(list_tokens), |page| page.stale).await?;
            Ok((page.tokens, page.next_page_token, page.stale))
        })
        .await
    }

    /// Revokes the token with this id. For operators, and for users on their own.
    pub async fn revoke_token(&self, id: &str) -> Result<(), Error> {
        let message = |request_id| RevokeTokenRequest { request_id, id: id.into(), user: String::new() };
        self.change(message, rpc!(revoke_token)).await.map(drop)
    }

    /// Revokes all of a user's tokens. For operators.
    pub async fn revoke_tokens_of(&self, user: &str) -> Result<(), Error> {
        let message = |request_id| RevokeTokenRequest { request_id, id: String::new(), user: user.into() };
        self.change(message, rpc!(revoke_token)).await.map(drop)
    }

    /// Shuts a user out and holds their waiting jobs, or with `false` undoes both. For operators.
    pub async fn set_user_disabled(&self, user: &str, disabled: bool) -> Result<(), Error> {
        let message = |request_id| SetUserDisabledRequest { request_id, user: user.into(), disabled };
        self.change(message, rpc!(set_user_disabled)).await.map(drop)
    }

    /// The users who are disabled, by name. For operators.
    pub async fn disabled_users(&self) -> Result<Read<Vec<DisabledUser>>, Error> {
        let answer = self.read(ListDisabledUsersRequest {}, rpc!(list_disabled_users), |answer| answer.stale).await?;
        Ok(Read { stale: answer.stale, value: answer.users })
    }

    /// Whom this client's token stands for, and that user's limits.
    pub async fn caller(&self) -> Result<Read<GetCallerResponse>, Error> {
        let value = self.read(GetCallerRequest {}, rpc!(get_caller), |answer| answer.stale).await?;
        Ok(Read { stale: value.stale, value })
    }

    /// A secret for the web page's address, with which a browser can sign in as this client's user, once and soon.
    pub async fn web_link(&self) -> Result<GetWebPassResponse, Error> {
        self.call(GetWebPassRequest { session: false }, rpc!(get_web_pass)).await
    }

    /// A token that holds all that a new host needs for [`Client::enrol`] or [`Client::add_controller`]. For operators.
    pub async fn create_join_token(&self, invitation: Invitation, lifetime: Duration) -> Result<String, Error> {
        let cluster = self.cluster().await?.value;
        // This client's own may be from before a rotation.
        let ca = cluster.ca.map_or_else(|| String::from_utf8_lossy(self.ca()).into_owned(), |ca| ca.certificate);
        let members = cluster.controllers.into_iter().map(|controller| controller.address);
        let mut addresses: Vec<_> = members.chain(self.addresses().await).collect();
        addresses.sort();
        addresses.dedup();
        let (secret, user) = (new_secret(), invitation.role().as_str_name().replace("HOST_ROLE_", "").to_lowercase());
        let rest =
            CreateTokenRequest { user, role: Role::Joiner.into(), invitation: Some(invitation), ..Default::default() };
        self.register(&secret, Lifetime::For(lifetime), rest).await?;
        let text = format!("{secret}\n{}\n{ca}", addresses.join(" "));
        Ok(format!("{JOIN_PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(text)))
    }

    /// A client that can only do what the token invites to.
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

    /// Certifies a host's key. For join tokens.
    pub async fn enrol(&self, request: EnrolRequest) -> Result<EnrolResponse, Error> {
        self.call(request, rpc!(enrol)).await
    }

    /// The certificates of nodes and login hosts. For operators.
    pub async fn certificates(&self) -> Result<Read<Vec<Certificate>>, Error> {
        Self::pages(|page_token| async move {
            let request = ListCertificatesRequest { page_size: 0, page_token };
            let page = self.read(request, rpc!(list_certificates), |page| page.stale).await?;
            Ok((page.certificates, page.next_page_token, page.stale))
        })
        .await
    }

    /// Begins to replace the CA, unless that is under way. [`Client::cluster`] shows the progress. For operators.
    ///
    /// `wait` is the longest that the old CA is kept for hosts that have yet to take up the new one.
    pub async fn rotate_ca(&self, wait: Duration) -> Result<(), Error> {
        let wait = Some(wait.try_into().map_err(|_| Error::Setup("the wait is too long".into()))?);
        self.change(|request_id| RotateCaRequest { request_id, wait }, rpc!(rotate_ca)).await.map(drop)
    }

    /// Shuts out the hosts of a hostlist. Without `unseen`, a name that the cluster does not know is refused. For operators.
    pub async fn revoke_certificates(&self, hosts: &str, unseen: bool) -> Result<(), Error> {
        let message = |request_id| RevokeCertificatesRequest { request_id, hosts: hosts.into(), unseen };
        self.change(message, rpc!(revoke_certificates)).await.map(drop)
    }
}
