//! Making and revoking tokens.

use rackem_topology::hostlist;

use super::RefusalKind::{Conflict, Denied, Full, Invalid, NotFound};
use super::{Change, Refusal};
use crate::command::{BindToken, CreateToken, OidcLogin, RevokeToken, RevokeTokens, Vouch};
use crate::{Caller, Host, HostKind, Role, Span, Token, limits};

impl Change<'_> {
    pub(super) fn create_token(&mut self, maker: Option<&Caller>, create: CreateToken) -> Result<(), Refusal> {
        let CreateToken { hash, caller, lifetime, invitation } = create;
        let (is_joiner, most) = (caller.role == Role::Joiner, limits::MAX_JOIN_LIFETIME);
        if is_joiner && lifetime.is_none_or(|span| span == Span::ZERO || span > most) {
            return Err(Invalid.because(format!("a join token lasts for more than 0s and at most {most}")));
        }
        if lifetime == Some(Span::ZERO) {
            return Err(Invalid.because("a token lasts for more than 0s"));
        }
        if invitation.is_some() && !is_joiner {
            return Err(Invalid.because("only a join token enrols hosts"));
        }
        if let Some(names) = invitation.as_ref().and_then(|invitation| invitation.names.as_ref()) {
            if names.len() > limits::INVITATION_BYTES {
                let most = limits::INVITATION_BYTES >> 10;
                return Err(Invalid.because(format!("a join token's hostlist can have at most {most} KiB")));
            }
            hostlist::nodes(names).map_err(|error| Invalid.because(error.0))?;
        }
        let created_at = self.state.now();
        let expires_at = lifetime.map(|span| created_at + span);
        let made_by = maker.filter(|_| is_joiner && self.state.at_level(3)).map(|maker| maker.user.clone());
        self.add_token(Token { invitation, made_by, ..Token::plain(hash, caller, created_at, expires_at) })
    }

    pub(super) fn bind_token(&mut self, caller: &Caller, BindToken { hash, joiner }: BindToken) -> Result<(), Refusal> {
        let now = self.state.now();
        let token = self.state.token(&hash).filter(|token| !token.has_expired(now));
        let token = token.ok_or_else(|| Denied.because("the join token has expired, or has been revoked"))?;
        if caller.role == Role::User || token.caller.role != Role::Joiner || token.invitation.is_some() {
            return Err(Denied.because("this is not a controller's join token"));
        }
        let remedy = "make another with `rackem cluster join-token --role controller`";
        match &token.joiner {
            Some(bound) if bound.id.is_some() && *bound != joiner => {
                Err(Denied.because(format!("the join token has been used, for {}; {remedy}", bound.name)))
            }
            Some(bound) if bound.name != joiner.name => {
                Err(Denied.because(format!("the join token is for {}, and not for {}", bound.name, joiner.name)))
            }
            _ => {
                self.state.tokens.insert(hash, Token { joiner: Some(joiner), ..token.clone() });
                Ok(())
            }
        }
    }

    pub(super) fn vouch(&mut self, caller: &Caller, Vouch { host, key, hash, lifetime }: Vouch) -> Result<(), Refusal> {
        self.state.check_key(&Host { kind: HostKind::Login, name: host.clone() }, &key)?;
        let (caller, created_at) = (Caller { role: Role::User, ..caller.clone() }, self.state.now());
        let is_own = |token: &&Token| token.caller == caller && token.vouched_by.is_some();
        let own = Vec::from_iter(self.state.tokens().filter(is_own).map(|token| (token.created_at, token.hash)));
        // A retry.
        if own.iter().any(|(_, known)| *known == hash) {
            return Ok(());
        }
        let expires_at = Some(created_at + lifetime);
        let vouched_by = Some(host);
        self.add_token(Token { vouched_by, ..Token::plain(hash, caller, created_at, expires_at) })?;
        if let Some((_, oldest)) = own.iter().min().filter(|_| own.len() >= limits::LOGINS) {
            self.state.tokens.remove(oldest);
        }
        Ok(())
    }

    pub(super) fn oidc_login(&mut self, caller: &Caller, login: OidcLogin) -> Result<(), Refusal> {
        let OidcLogin { hash, lifetime, .. } = login;
        // Some directories ignore case.
        if caller.user.eq_ignore_ascii_case("root") {
            return Err(Denied.because("root cannot log in through OpenID Connect"));
        }
        let (caller, now) = (Caller { role: Role::User, ..caller.clone() }, self.state.now());
        let is_own = |token: &&Token| token.caller == caller && token.from_oidc;
        let own = Vec::from_iter(self.state.tokens().filter(is_own).map(|token| (token.expires_at, token.hash)));
        // A retry.
        if own.iter().any(|(_, known)| *known == hash) {
            return Ok(());
        }
        self.add_token(Token { from_oidc: true, ..Token::plain(hash, caller, now, Some(now + lifetime)) })?;
        // By expiry, so that the web page's brief logins do not push out a laptop's.
        if let Some((_, first_to_end)) = own.iter().min().filter(|_| own.len() >= limits::LOGINS) {
            self.state.tokens.remove(first_to_end);
        }
        Ok(())
    }

    fn add_token(&mut self, token: Token) -> Result<(), Refusal> {
        Caller::check_user(&token.caller.user).map_err(|rule| Invalid.because(rule))?;
        self.state.check_enabled(&token.caller).map_err(|why| Denied.because(why))?;
        if self.state.token(&token.hash).is_some() {
            return Err(Conflict.because("this token exists already"));
        }
        let now = self.state.now();
        let is_old = |token: &Token| token.expires_at.is_some_and(|end| now.since(end) > limits::EXPIRED_TOKENS_KEPT);
        if self.state.at_level(2) && self.state.tokens.len() >= limits::TOKENS && !self.state.tokens().any(is_old) {
            return Err(Full.because(format!("the cluster holds its limit of {} tokens", limits::TOKENS)));
        }
        self.drop_tokens(is_old);
        self.state.tokens.insert(token.hash, token);
        Ok(())
    }

    pub(super) fn drop_tokens(&mut self, is_meant: impl Fn(&Token) -> bool) {
        for hash in Vec::from_iter(self.state.tokens().filter(|token| is_meant(token)).map(|token| token.hash)) {
            self.state.tokens.remove(&hash);
        }
    }

    pub(super) fn revoke_token(&mut self, caller: &Caller, RevokeToken { hash }: RevokeToken) -> Result<(), Refusal> {
        let is_own = |token: &Token| caller.is_operator() || token.caller == *caller;
        self.revoke(|token| token.hash == hash && is_own(token), "there is no such token")
    }

    pub(super) fn revoke_tokens(&mut self, RevokeTokens { user }: RevokeTokens) -> Result<(), Refusal> {
        self.revoke(|token| token.caller.user == user && token.caller.role != Role::Joiner, "this user has no token")
    }

    fn revoke(&mut self, is_meant: impl Fn(&Token) -> bool, if_none: &str) -> Result<(), Refusal> {
        if !self.state.tokens().any(&is_meant) {
            return Err(NotFound.because(if_none));
        }
        // With only tokens that expire, the cluster would one day have no operator.
        if !self.state.tokens().any(|token| self.is_lasting_operator(token) && !is_meant(token)) {
            return Err(Conflict.because(
                "this is the last operator's token that never expires; create another first, with --ttl never",
            ));
        }
        self.drop_tokens(is_meant);
        Ok(())
    }
}
