//! Verifies an ID token, and finds the Unix user that it stands for.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use openidconnect::core::{
    CoreGenderClaim, CoreIdTokenVerifier, CoreJsonWebKeySet, CoreJweContentEncryptionAlgorithm, CoreJwsSigningAlgorithm,
};
use openidconnect::{AdditionalClaims, ClientId, IssuerUrl, Nonce, NonceVerifier};
use rackem_setup::oidc::OidcSettings;
use rackem_state::{Caller, limits};
use rackem_text::excerpt;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Debug, Serialize, Deserialize)]
struct OtherClaims {
    #[serde(flatten)]
    all: BTreeMap<String, Value>,
}

impl AdditionalClaims for OtherClaims {}

type IdToken =
    openidconnect::IdToken<OtherClaims, CoreGenderClaim, CoreJweContentEncryptionAlgorithm, CoreJwsSigningAlgorithm>;

#[derive(Debug)]
pub struct Identity {
    pub user: String,
    /// The provider's own lasting name for the account.
    pub subject: String,
}

/// The device flow has no `nonce`.
pub fn verify(
    settings: &OidcSettings,
    keys: CoreJsonWebKeySet,
    id_token: &str,
    nonce: Option<&Nonce>,
) -> anyhow::Result<Identity> {
    let (client, issuer) = (ClientId::new(settings.client_id.clone()), IssuerUrl::new(settings.issuer.clone())?);
    // With no secret, the verifier takes only the algorithms of the provider's public keys.
    let verifier = CoreIdTokenVerifier::new_public_client(client, issuer, keys).allow_any_alg();
    let id_token: IdToken = id_token.parse().context("the ID token cannot be read")?;
    let check_nonce = |found: Option<&Nonce>| nonce.map_or(Ok(()), |expected| expected.verify(found));
    let claims = id_token.into_claims(&verifier, check_nonce).context("the ID token is not valid")?;
    let subject = excerpt(claims.subject().as_str(), limits::NAME_BYTES);
    let claims = serde_json::to_value(claims)?;
    let user = unix_user(settings, &claims)?;
    check_groups(settings, &claims, &user)?;
    Ok(Identity { user, subject })
}

fn unix_user(settings: &OidcSettings, claims: &Value) -> anyhow::Result<String> {
    let claim = settings.user_claim.as_str();
    let value = claims[claim].as_str().with_context(|| format!("the ID token has no text in the claim `{claim}`"))?;
    let user = match &settings.email_domain {
        None => value.to_owned(),
        Some(domain) => {
            ensure!(claims["email_verified"] == true, "the provider has not verified the address {value:?}");
            let parts = value.split_once('@').filter(|(_, found)| found.eq_ignore_ascii_case(domain));
            let (name, _) = parts.with_context(|| format!("the address {value:?} is not at {domain}"))?;
            name.to_ascii_lowercase()
        }
    };
    // POSIX's portable names, and the `name@domain` of SSSD. No two of these look alike.
    let is_portable = user.chars().all(|c| c.is_ascii_alphanumeric() || "._-@".contains(c));
    let is_name = is_portable && !user.starts_with(['.', '-', '@']) && Caller::check_user(&user).is_ok();
    ensure!(is_name, "the claim `{claim}` gives {user:?}, which is not a Unix user's name");
    Ok(user)
}

fn check_groups(settings: &OidcSettings, claims: &Value, user: &str) -> anyhow::Result<()> {
    let Some(allowed) = &settings.groups else { return Ok(()) };
    let claim = settings.groups_claim();
    let groups = match &claims[claim] {
        Value::Array(groups) => groups.as_slice(),
        one => std::slice::from_ref(one),
    };
    let is_member = groups.iter().filter_map(Value::as_str).any(|group| allowed.iter().any(|one| one == group));
    ensure!(is_member, "by the claim `{claim}`, {user} is in no group that may log in");
    Ok(())
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
    use ring::signature::{Ed25519KeyPair, KeyPair};
    use serde_json::json;

    use super::*;

    const PROVIDERS_KEY: u8 = 1;

    fn key(seed: u8) -> Ed25519KeyPair {
        Ed25519KeyPair::from_seed_unchecked(&[seed; 32]).unwrap()
    }

    fn merged(mut base: Value, changes: &Value) -> Value {
        base.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        base
    }

    /// A good ID token, but for the `changes` to its claims.
    fn id_token(algorithm: &str, seed: u8, changes: &Value) -> String {
        let claims = json!({
            "iss": "https://id.example", "aud": "rackem", "iat": 1, "exp": 9_000_000_000_u64, "nonce": "ours",
            "sub": "1815", "unix_name": "ada", "email": "Ada@Lab.example", "email_verified": true, "groups": ["a", "gpu"],
        });
        let parts = [json!({"alg": algorithm}), merged(claims, changes)];
        let signed = parts.map(|part| BASE64.encode(part.to_string())).join(".");
        format!("{signed}.{}", BASE64.encode(key(seed).sign(signed.as_bytes())))
    }

    /// The user, or the refusal.
    fn verdict(settings: &Value, id_token: &str) -> String {
        let usual = json!({"issuer": "https://id.example", "client_id": "rackem", "user_claim": "unix_name"});
        let settings = serde_json::from_value(merged(usual, settings)).unwrap();
        let public = BASE64.encode(key(PROVIDERS_KEY).public_key());
        let keys = json!({"keys": [{"kty": "OKP", "crv": "Ed25519", "alg": "EdDSA", "x": public}]});
        match verify(&settings, serde_json::from_value(keys).unwrap(), id_token, Some(&Nonce::new("ours".into()))) {
            Ok(identity) => format!("user {}, subject {}", identity.user, identity.subject),
            Err(error) => format!("{error:#}"),
        }
    }

    #[track_caller]
    fn expect(settings: &Value, changes: Value, expected: &str) {
        let found = verdict(settings, &id_token("EdDSA", PROVIDERS_KEY, &changes));
        assert!(found.contains(expected), "{changes}: {found}");
    }

    #[test]
    fn only_the_providers_fresh_token_for_this_login_is_taken() {
        let usual = &json!({});
        expect(usual, json!({}), "user ada, subject 1815");
        expect(usual, json!({"iss": "https://other.example"}), "Invalid issuer");
        expect(usual, json!({"aud": "wiki"}), "Invalid audiences");
        expect(usual, json!({"aud": ["rackem", "wiki"]}), "Invalid audiences");
        expect(usual, json!({"exp": 2}), "Expired");
        expect(usual, json!({"nonce": "theirs"}), "Invalid nonce");
        expect(usual, json!({"nonce": null}), "Invalid nonce");
        for (algorithm, seed) in [("EdDSA", PROVIDERS_KEY + 1), ("none", PROVIDERS_KEY), ("HS256", PROVIDERS_KEY)] {
            let found = verdict(usual, &id_token(algorithm, seed, &json!({})));
            assert!(found.contains("Signature verification failed"), "{algorithm}: {found}");
        }
    }

    #[test]
    fn the_claim_must_be_a_unix_users_name() {
        let usual = &json!({});
        expect(usual, json!({"unix_name": "a.b@ad.example"}), "user a.b@ad.example,");
        expect(&json!({"user_claim": "preferred_username"}), json!({"preferred_username": "bo"}), "user bo,");
        for name in ["", "ada lovelace", "../ada", "-ada", "@nlp", "\u{430}da", "a".repeat(257).as_str()] {
            expect(usual, json!({"unix_name": name}), "not a Unix user's name");
        }
        for value in [json!(null), json!(1000), json!(["ada"])] {
            expect(usual, json!({"unix_name": value}), "no text in the claim `unix_name`");
        }
    }

    #[test]
    fn an_address_must_be_verified_and_at_the_domain() {
        let by_email = &json!({"user_claim": "email", "email_domain": "lab.example"});
        expect(by_email, json!({}), "user ada,");
        for flag in [json!(false), json!("false"), json!(null)] {
            expect(by_email, json!({"email_verified": flag}), "has not verified");
        }
        for address in ["ada", "ada@other-lab.example", "ada@lab.example.org", "ada@other.example@lab.example"] {
            expect(by_email, json!({"email": address}), "is not at lab.example");
        }
    }

    #[test]
    fn groups_keep_others_out() {
        let for_some = &json!({"groups": ["gpu"]});
        expect(for_some, json!({}), "user ada,");
        expect(for_some, json!({"groups": "gpu"}), "user ada,");
        for groups in [json!(["gpus"]), json!([]), json!(null)] {
            expect(for_some, json!({"groups": groups}), "ada is in no group that may log in");
        }
        expect(&json!({"groups": ["gpu"], "groups_claim": "roles"}), json!({}), "by the claim `roles`");
    }
}
