//! EC2, STS and the credential endpoints. SigV4 is worked out here from its specification.

use axum::response::IntoResponse;
use http::StatusCode;
use rackem_discovery::Member;
use ring::{digest, hmac};
use serde_json::json;

use super::identity::metadata;
use super::stand_in::*;

const ROLE: &str = "arn:aws:iam::123456789012:role/topology";
const OTHER_REGION: &str = "eu-north-1";

pub const AWS: Vendor = Vendor {
    name: "aws",
    answer,
    addresses: &["endpoint", "stsEndpoint", "containerUrl", "imdsUrl"],
    credentials: || json!({"accessKeyId": "ASIAGIVEN", "secretAccessKey": SECRET, "token": TOKEN}),
};

/// The key's id and the region, if the signature is right.
fn signer(call: &Call) -> Option<(String, String)> {
    let fields = call.header("authorization").strip_prefix("AWS4-HMAC-SHA256 ")?;
    let field = |name: &str| fields.split(',').find_map(|field| field.trim().strip_prefix(name)?.strip_prefix('='));
    let ((key_id, scope), names) = (field("Credential")?.split_once('/')?, field("SignedHeaders")?);
    let (time, region) = (call.header("x-amz-date"), scope.split('/').nth(1)?);
    let hash = |bytes: &[u8]| hex::encode(digest::digest(&digest::SHA256, bytes));
    let mac = |key: Vec<u8>, text: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
    };
    let headers = String::from_iter(names.split(';').map(|name| format!("{name}:{}\n", call.header(name))));
    let request = format!("POST\n/\n\n{headers}\n{names}\n{}", hash(&call.body));
    let key = [time.get(..8)?, region, "ec2", "aws4_request"].into_iter().fold(format!("AWS4{SECRET}").into(), mac);
    let signature = mac(key, &format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{}", hash(request.as_bytes())));
    // Temporary keys start with ASIA, and need their token.
    let has_token = call.header("x-amz-security-token") == if key_id.starts_with("ASIA") { TOKEN } else { "" };
    let is_right = has_token && names.contains("host;x-amz-date") && field("Signature")? == hex::encode(signature);
    is_right.then(|| (key_id.into(), region.into()))
}

fn error(status: StatusCode, code: &str) -> Reply {
    let text =
        format!("<Response><Errors><Error><Code>{code}</Code><Message>{TOKEN}</Message></Error></Errors></Response>");
    Ok((status, text).into_response())
}

fn answer(call: &Call) -> Reply {
    let keys = |id| json!({"Code": "Success", "AccessKeyId": id, "SecretAccessKey": SECRET, "Token": TOKEN});
    match (call.line(), call.value("Action").as_deref()) {
        (("POST", "/"), Some("DescribeInstanceTopology")) => describe(call),
        (("POST", "/"), Some("AssumeRoleWithWebIdentity")) if call.number() == 1 => {
            error(StatusCode::BAD_REQUEST, "Throttling")
        }
        (("POST", "/"), Some("AssumeRoleWithWebIdentity")) => {
            let form = [
                ("Version", "2011-06-15"),
                ("RoleArn", ROLE),
                ("RoleSessionName", "rackem"),
                ("WebIdentityToken", POD_TOKEN),
            ];
            call.require_values(&form)?;
            reply(format!(
                "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Audience>sts</Audience>
                <Credentials><SessionToken>{TOKEN}</SessionToken>
                <SecretAccessKey>{SECRET}</SecretAccessKey><AccessKeyId>ASIAWEB</AccessKeyId>
                </Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"
            ))
        }
        (("GET", "/v1/credentials"), _) => {
            call.require(call.header("authorization") == POD_TOKEN).and(reply(keys("ASIAPOD")))
        }
        (("GET", "/v2/credentials/task"), _) => reply(keys("ASIATASK")),
        _ => metadata(
            call,
            &[
                ("latest/meta-data/iam/security-credentials/", "tray+role".into()),
                ("latest/meta-data/iam/security-credentials/tray+role", keys("ASIAINSTANCE").to_string()),
            ],
        ),
    }
}

fn describe(call: &Call) -> Reply {
    let Some((_, region)) = signer(call) else { return error(StatusCode::UNAUTHORIZED, "AuthFailure") };
    let ids = Vec::from_iter((1..).map_while(|number| call.value(&format!("InstanceId.{number}"))));
    call.require_values(&[("Version", "2016-11-15")])?;
    call.require(ids.len() <= 100 && ids.is_empty() == call.value("MaxResults").is_some())?;
    if ids.contains(&id("gone")) {
        return error(StatusCode::BAD_REQUEST, "InvalidInstanceID.NotFound");
    }
    let (mut trays, next) = call.page(call.value("NextToken"))?;
    trays.retain(|(node, _)| ids.contains(&id(node)) || ids.is_empty());
    trays.retain(|(_, rack)| region == REGION || *rack == "b");
    let item = |(node, rack): &Tray| {
        let nodes = String::from_iter(root_first(rack).iter().map(|switch| format!("\n  <item>{switch}</item>")));
        let (id, block) = (id(node), domain(rack));
        format!(
            "<item><instanceId>{id}</instanceId><instanceType>p6e-gb200.36xlarge</instanceType>
            <networkNodeSet>{nodes}</networkNodeSet><capacityBlockId>{block}</capacityBlockId></item>"
        )
    };
    let stopped = "<item><instanceId>i-stopped</instanceId><networkNodeSet/></item>";
    let items = if trays.is_empty() { String::new() } else { String::from_iter(trays.iter().map(item)) + stopped };
    let next = next.map(|token| format!("<nextToken>{token}</nextToken>")).unwrap_or_default();
    reply(format!(
        r#"<?xml version="1.0" encoding="UTF-8"?>
        <DescribeInstanceTopologyResponse xmlns="http://ec2.amazonaws.com/doc/2016-11-15/">
        <requestId>1</requestId><instanceSet>{items}</instanceSet>{next}</DescribeInstanceTopologyResponse>"#
    ))
}

async fn without_credentials() -> StandIn {
    StandIn::start(&AWS).await.with_credentials(json!({}))
}

async fn key_used(cloud: &StandIn) -> String {
    assert_site(cloud.discover().await);
    signer(cloud.calls().last().unwrap()).unwrap().0
}

#[tokio::test]
async fn each_source_of_keys_comes_before_the_last_one_added() {
    let mut cloud = without_credentials().await;
    assert_eq!(key_used(&cloud).await, "ASIAINSTANCE");
    let pod_agent = format!("{}/v1/credentials", cloud.url);
    cloud = cloud.with_variable("AWS_CONTAINER_CREDENTIALS_FULL_URI", pod_agent);
    cloud = cloud.with_variable_file("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", POD_TOKEN);
    assert_eq!(key_used(&cloud).await, "ASIAPOD");
    cloud = cloud.with_variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "/v2/credentials/task");
    assert_eq!(key_used(&cloud).await, "ASIATASK");
    cloud = cloud.with_variable("AWS_ROLE_ARN", ROLE).with_variable_file("AWS_WEB_IDENTITY_TOKEN_FILE", POD_TOKEN);
    let lab = format!("[profile  lab]\naws_access_key_id=AKIALAB\naws_secret_access_key={SECRET}");
    cloud.file(".aws/config", &format!("[default]\nregion = {REGION}\ns3 =\n  x = 1\n{lab}"));
    assert_eq!(key_used(&cloud).await, "ASIAWEB");
    cloud.file(
        ".aws/credentials",
        &format!("# mine\n\n[default]\nAWS_ACCESS_KEY_ID = AKIAFILE\naws_secret_access_key = {SECRET} "),
    );
    assert_eq!(key_used(&cloud).await, "AKIAFILE");
    cloud = cloud.with_variable("AWS_PROFILE", "lab");
    assert_eq!(key_used(&cloud).await, "AKIALAB");
    cloud = cloud.with_variable("AWS_ACCESS_KEY_ID", "AKIAENV").with_variable("AWS_SECRET_ACCESS_KEY", SECRET);
    assert_eq!(key_used(&cloud).await, "AKIAENV");
    cloud = cloud.with(json!({"profile": "default"}));
    assert_eq!(key_used(&cloud).await, "AKIAFILE");
    assert_eq!(key_used(&cloud.with_credentials((AWS.credentials)())).await, "ASIAGIVEN");
}

#[tokio::test]
async fn a_source_that_is_wrong_is_named_and_not_passed_over() {
    let files = [
        ("[other]", "the AWS files have no profile default"),
        ("[default]\naws_access_key_id = AKIA", "profile default: the credentials have no aws_secret_access_key"),
        ("[default]\nrole_arn = x", "role_arn is not supported"),
        ("[default]\nhush-secret", "keys: line 2: expected [PROFILE]"),
    ];
    for (text, cause) in files {
        let cloud = without_credentials().await.with(json!({"credentialsFile": "keys"}));
        cloud.file("keys", text);
        assert_refused(cloud.discover().await, 400, cause);
    }
    let cloud = without_credentials().await.with_variable("AWS_EC2_METADATA_DISABLED", "True");
    assert_refused(cloud.discover().await, 400, "no AWS credentials");
    let cloud =
        cloud.with_variable("AWS_ROLE_ARN", ROLE).with_variable_file("AWS_WEB_IDENTITY_TOKEN_FILE", "hush-stale");
    // The first answer is a 400 for throttling, which is tried again.
    assert_refused(cloud.discover().await, 502, "the web identity: POST");
    assert_eq!(cloud.calls().len(), 2);
    let cloud = cloud.with_credentials(json!({"accessKeyId": "AKIA"}));
    assert_refused(cloud.discover().await, 400, "no secretAccessKey");
    let cloud = cloud.with_credentials(json!({"accessKeyId": "AKIA", "secretAccessKey": "hush-wrong"}));
    assert_refused(cloud.discover().await, 502, "401 Unauthorized: AuthFailure");
}

#[tokio::test]
async fn instances_are_named_unless_they_are_too_many_or_one_is_gone() {
    let member = |name: String| Member { instance: Some(id(&name)), region: Some(REGION.into()), node: name };
    let cloud = StandIn::start(&AWS).await;
    assert_eq!(cloud.discover_of(&members()[..2]).await.unwrap().len(), 2);
    assert_site(cloud.discover_of(&Vec::from_iter((1..=101).map(|number| member(format!("n{number}"))))).await);
    assert_site(cloud.discover_of(&[member("n1".into()), member("gone".into())]).await);
}

#[tokio::test]
async fn each_region_is_asked_for_its_own_members() {
    let mut members = members();
    members[3..].iter_mut().for_each(|member| member.region = Some(OTHER_REGION.into()));
    members[0].region = None;
    let mut found = StandIn::start(&AWS).await.discover_of(&members).await.unwrap();
    found.sort_by_key(|instance| instance.id.clone());
    let regions = Vec::from_iter(assert_site(Ok(found)).into_iter().filter_map(|instance| instance.region));
    assert_eq!(regions, [[REGION; 3], [OTHER_REGION; 3]].concat());
}
