use std::sync::Arc;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use futures::StreamExt;
use serde_json::json;
use shipshape_proto::v1::{
    FinishLoginRequest, FinishLoginResponse, Query, StartLoginRequest, StartLoginResponse, WatchRequest,
};
use shipshape_transport::sha256;
use tokio_util::sync::CancellationToken;

use super::{SignIn, Terminal};
use crate::{
    access::{Caller, Role},
    api::Watches,
    error::CallResult,
    identity::{Identity, testing::*},
    refusal::Reason,
    service::{
        Service,
        operations::{halts, tokens},
        testing::*,
    },
};

const OPERATORS: &str = "bindings: [{groups: [platform], role: operator}]";
const VERIFIER: &str = "a-secret-that-only-the-terminal-has-0123456789";
const NAME: &str = "oidc:operator@example.com";

fn challenge() -> String {
    URL_SAFE_NO_PAD.encode(sha256(VERIFIER.as_bytes()))
}

struct Hub {
    issuer: TestIssuer,
    service: Service,
}

impl Hub {
    async fn with(access_file: &str) -> Self {
        let issuer = TestIssuer::start().await;
        let service = service_with(issuer.sign_on(access_file)).await;
        Self { issuer, service }
    }

    async fn person(&self) -> Identity {
        self.service.sign_on().verify(&self.issuer.token(json!({})), "GetCaller").await.unwrap()
    }

    async fn caller(&self, token: &str) -> CallResult<Caller> {
        self.service.bearer(token, "GetCaller").await
    }

    async fn browser(&self, secret: &str) -> CallResult<Caller> {
        self.service.caller(&self.service.session_token(secret).await?.unwrap()).await
    }

    async fn start_device_login(&self) -> CallResult<StartLoginResponse> {
        let request = StartLoginRequest { code_challenge: challenge(), loopback_port: 0 };
        self.service.start_login(request, "https://hub.example.com").await
    }

    async fn finish(&self, login_id: &str, verifier: &str, code: &str) -> CallResult<FinishLoginResponse> {
        let request =
            FinishLoginRequest { login_id: login_id.into(), code_verifier: verifier.into(), code: code.into() };
        self.service.finish_login(request).await
    }

    async fn browser_code(&self) -> CallResult<String> {
        self.service.code_for_terminal(&self.person().await, &Terminal::new(8000, &challenge())?).await
    }

    async fn log_in(&self) -> String {
        self.finish("browser", VERIFIER, &self.browser_code().await.unwrap()).await.unwrap().token
    }

    async fn stored_text(&self) -> String {
        let all = "SELECT concat((SELECT array_agg(s) FROM provider_sessions s), (SELECT array_agg(l) FROM logins l))";
        sqlx::query_scalar(all).fetch_one(&self.service.pool).await.unwrap()
    }
}

#[tokio::test]
async fn a_browsers_code_works_once_and_only_with_the_terminals_verifier() {
    let hub = Hub::with(OPERATORS).await;
    let code = hub.browser_code().await.unwrap();
    assert_refused(hub.finish("browser", "another verifier", &code).await, "another client's");
    let token = hub.finish("browser", VERIFIER, &code).await.unwrap().token;
    assert_refused(hub.finish("browser", VERIFIER, &code).await, "has been used");
    let caller = hub.caller(&token).await.unwrap();
    assert_eq!((caller.name.as_str(), caller.role), (NAME, Role::Operator));

    let stored = hub.stored_text().await;
    assert!(stored.contains("operator@example.com") && !stored.contains(&token[5..]), "{stored}");

    let late = hub.browser_code().await.unwrap();
    execute(&hub.service, "UPDATE logins SET expires_at = expires_at - interval '3 minutes'").await;
    assert_refused(hub.finish("browser", VERIFIER, &late).await, "has expired");
}

#[tokio::test]
async fn a_session_a_link_and_a_stream_lose_a_right_with_its_binding() {
    let hub = Hub::with(OPERATORS).await;
    let token = hub.log_in().await;
    let terminal = hub.caller(&token).await.unwrap();
    let job = hub.caller(&hub.issuer.token(json!({}))).await.unwrap();
    let link = hub.service.open_link(&terminal).await.unwrap();
    let linked = hub.service.close_sign_in(&link, SignIn::Link).await.unwrap().unwrap();
    let browser = hub.service.sign_in_browser(&hub.person().await).await.unwrap();
    let everyone = async || {
        [
            hub.caller(&token).await,
            hub.browser(&browser).await,
            hub.service.caller(&linked).await,
            hub.service.caller_again(&terminal, "Watch").await,
            hub.service.caller_again(&job, "Watch").await,
        ]
    };

    hub.issuer.change_access(hub.service.sign_on(), "bindings: [{groups: [platform], role: viewer}]");
    assert_eq!(everyone().await.map(|caller| caller.unwrap().role), [Role::Viewer; 5]);
    hub.issuer.change_access(hub.service.sign_on(), "bindings: []");
    assert_eq!(everyone().await.map(|caller| refusal(caller).reason), [Reason::PermissionDenied; 5]);
    assert_refused(hub.browser_code().await, "has no binding");
    assert_refused(hub.service.sign_in_browser(&hub.person().await).await, "has no binding");

    // A logout needs no binding, and holds when the binding comes back.
    hub.service.log_out(Some(&format!("Bearer {token}"))).await.unwrap();
    hub.issuer.change_access(hub.service.sign_on(), OPERATORS);
    assert_refused(hub.caller(&token).await, "run `shipshape login`");
    assert_eq!(refusal(hub.service.caller(&linked).await).reason, Reason::Unauthenticated);
}

#[tokio::test]
async fn a_session_ends_after_its_lifetime_or_with_a_change_of_provider() {
    let hub = Hub::with(OPERATORS).await;
    let token = hub.log_in().await;
    let expires_at = hub.caller(&token).await.unwrap().expires_at().unwrap();
    assert!((expires_at.as_second() - now() - 12 * 3600).abs() < 120);

    let other_provider = TestIssuer::start().await;
    let moved = Service { sign_on: Arc::new(other_provider.sign_on(OPERATORS)), ..hub.service.clone() };
    assert_refused(moved.bearer(&token, "GetCaller").await, "run `shipshape login`");

    execute(&hub.service, "UPDATE provider_sessions SET expires_at = expires_at - interval '12 hours'").await;
    assert_refused(hub.caller(&token).await, "run `shipshape login`");
}

#[tokio::test]
async fn an_admin_of_the_whole_fleet_ends_all_of_a_persons_sessions() {
    let hub = Hub::with(OPERATORS).await;
    let token = hub.log_in().await;
    let login = hub.start_device_login().await.unwrap();
    hub.service.approve_device(&login.user_code, &hub.caller(&token).await.unwrap()).await.unwrap();
    let browser = hub.service.sign_in_browser(&hub.person().await).await.unwrap();
    assert_refused(tokens::revoke(&hub.service, NAME, &confined(&hub.service, "env=dev").await).await, "whole fleet");
    assert_refused(tokens::revoke(&hub.service, "oidc:viewer@example.com", &admin()).await, "has no session");
    tokens::revoke(&hub.service, NAME, &admin()).await.unwrap();
    assert_refused(hub.caller(&token).await, "was ended");
    assert_eq!(refusal(hub.browser(&browser).await).reason, Reason::Unauthenticated);
    assert_refused(hub.finish(&login.login_id, VERIFIER, "").await, "has expired");
}

#[tokio::test]
async fn an_identity_token_makes_no_link_and_a_static_token_cannot_log_out() {
    let hub = Hub::with(OPERATORS).await;
    let job = hub.caller(&hub.issuer.token(json!({}))).await.unwrap();
    assert_refused(hub.service.open_link(&job).await, "an identity token cannot");
    caller_with(&hub.service, new_token("ci")).await;
    assert_refused(hub.service.log_out(Some("Bearer ci")).await, "token revoke");
    assert_eq!(hub.caller("ci").await.unwrap().name, "ci");
}

#[tokio::test]
async fn static_tokens_and_sessions_ask_nothing_of_the_provider() {
    let hub = Hub::with(OPERATORS).await;
    let session = hub.log_in().await;
    caller_with(&hub.service, new_token("ci")).await;
    hub.issuer.script().health = Health::Hanging;
    hub.issuer.script().requests.clear();
    hub.service.bearer("ci", "Halt").await.unwrap();
    hub.service.bearer(&session, "Halt").await.unwrap();
    assert_eq!(hub.issuer.script().requests, [""; 0]);
}

#[tokio::test]
async fn the_hubs_own_device_code_gives_a_session_that_ends_with_the_browsers() {
    let hub = Hub::with(OPERATORS).await;
    let login = hub.start_device_login().await.unwrap();
    assert_eq!(login.url, "https://hub.example.com/console/device");
    assert_eq!(hub.finish(&login.login_id, VERIFIER, "").await.unwrap().token, "");

    let secret = hub.service.sign_in_browser(&hub.person().await).await.unwrap();
    execute(&hub.service, "UPDATE provider_sessions SET expires_at = expires_at - interval '5 hours'").await;
    let person = hub.browser(&secret).await.unwrap();
    assert_refused(hub.service.approve_device(&login.user_code, &admin()).await, "no terminal is waiting");
    assert_refused(hub.service.approve_device("AAAA-AAAA", &person).await, "no terminal is waiting");
    hub.service.approve_device(&format!(" {} ", login.user_code.to_lowercase()), &person).await.unwrap();
    assert_refused(hub.service.approve_device(&login.user_code, &person).await, "no terminal is waiting");

    assert_refused(hub.finish(&login.login_id, "another verifier", "").await, "another client's");
    let token = hub.finish(&login.login_id, VERIFIER, "").await.unwrap().token;
    assert_eq!(hub.caller(&token).await.unwrap().expires_at(), person.expires_at());
}

#[tokio::test]
async fn the_providers_device_grant_is_polled_no_faster_than_it_asks() {
    let hub = Hub::with(OPERATORS).await;
    hub.issuer.offer_device_grant();
    let login = hub.start_device_login().await.unwrap();
    assert_eq!([&login.url, &login.user_code], ["https://sso.example.com/device", "WXYZ-1234"]);
    assert!(!hub.stored_text().await.contains("device-secret"));

    let poll = async || hub.finish(&login.login_id, VERIFIER, "").await;
    let pass_interval =
        async || execute(&hub.service, "UPDATE logins SET polled_at = now() - interval '1 minute'").await;
    assert_eq!(poll().await.unwrap(), FinishLoginResponse { token: String::new(), interval_seconds: 1 });
    hub.issuer.script().tokens = Err("slow_down");
    pass_interval().await;
    assert_eq!(poll().await.unwrap().interval_seconds, 6);
    assert_eq!(poll().await.unwrap().interval_seconds, 6);
    assert_eq!(hub.issuer.requests_for("/token"), 2);

    hub.issuer.script().tokens = Err("access_denied");
    pass_interval().await;
    assert_refused(poll().await, "access_denied");
    hub.issuer.script().tokens = Ok(hub.issuer.token(json!({})));
    pass_interval().await;
    assert_eq!(hub.caller(&poll().await.unwrap().token).await.unwrap().name, NAME);
}

#[tokio::test]
async fn a_provider_that_refuses_this_client_its_device_grant_leaves_the_hubs_own() {
    let hub = Hub::with(OPERATORS).await;
    hub.issuer.offer_device_grant();
    hub.issuer.script().client_secret = "another client's";
    assert_eq!(hub.start_device_login().await.unwrap().url, "https://hub.example.com/console/device");
}

#[tokio::test]
async fn strangers_can_store_only_so_many_logins_and_a_browser_still_gets_in() {
    let hub = Hub::with(OPERATORS).await;
    let fill = "INSERT INTO logins (hash, code_challenge, interval_seconds, expires_at)
                SELECT int4send(n), '', 2, now() + interval '10 minutes' FROM generate_series(1, 1000) n";
    execute(&hub.service, fill).await;
    assert_eq!(refusal(hub.start_device_login().await).reason, Reason::ResourceExhausted);
    hub.caller(&hub.log_in().await).await.unwrap();
    execute(&hub.service, "UPDATE logins SET expires_at = now()").await;
    hub.start_device_login().await.unwrap();
    let stored: i64 = sqlx::query_scalar("SELECT count(*) FROM logins").fetch_one(&hub.service.pool).await.unwrap();
    assert_eq!(stored, 1);
}

#[tokio::test]
async fn the_audit_names_the_person_who_signs_in_and_out() {
    let hub = Hub::with(OPERATORS).await;
    let token = hub.log_in().await;
    hub.service.log_out(Some(&format!("Bearer {token}"))).await.unwrap();
    let secret = hub.service.sign_in_browser(&hub.person().await).await.unwrap();
    hub.service.sign_out_browser(&secret).await.unwrap();
    assert_eq!(hub.stored_text().await, "");

    let mut entries: Vec<String> =
        audit_log(&hub.service).await.iter().map(|entry| format!("{} {}", entry.actor, entry.action)).collect();
    entries.sort();
    assert_eq!(entries, ["sign in", "sign in", "sign out", "sign out"].map(|action| format!("{NAME} {action}")));
}

#[tokio::test]
async fn a_halt_reaches_the_clusters_of_each_operators_binding_and_none_that_is_only_viewed() {
    let hub = Hub::with(
        "bindings:
- {groups: [platform], role: viewer}
- {groups: [platform], role: operator, clusters: env=dev}
- {groups: [platform], role: operator, clusters: env=staging}",
    )
    .await;
    for name in ["dev", "staging", "prod"] {
        add_cluster(&hub.service, name, &format!("env={name}")).await;
    }
    let caller = hub.caller(&hub.log_in().await).await.unwrap().for_method("Halt").unwrap().remove(0);
    let halt = async |clusters: &str| {
        let states = halts::halt(&hub.service, &selector(clusters), &caller).await?;
        Ok(states.into_iter().map(|state| state.cluster).collect::<Vec<_>>())
    };
    assert_eq!(halt("env=staging").await.unwrap(), ["staging"]);
    assert_eq!(halt("*").await.unwrap(), ["dev", "staging"]);
    assert_refused(halt("env=prod").await, "selects no cluster");
}

#[tokio::test]
async fn an_open_watch_ends_when_the_binding_for_its_cluster_goes() {
    let dev = "{groups: [platform], role: operator, clusters: env=dev}";
    let shop = "{groups: [platform], role: viewer, clusters: env=prod, namespaces: [shop]}";
    let hub = Hub::with(&format!("bindings: [{dev}, {shop}]")).await;
    add_cluster(&hub.service, "dev", "env=dev").await;
    add_cluster(&hub.service, "prod", "env=prod").await;
    let caller = hub.caller(&hub.log_in().await).await.unwrap();
    let request =
        WatchRequest { query: Some(Query { cluster: "prod".into(), ..Query::default() }), ..Default::default() };
    let mut events = Watches::new(hub.service.clone(), CancellationToken::new()).open(request, &caller).await.unwrap();
    events.next().await.unwrap().unwrap();
    hub.issuer.change_access(hub.service.sign_on(), &format!("bindings: [{dev}]"));
    assert_eq!(events.next().await.unwrap().unwrap_err().code(), tonic::Code::PermissionDenied);
}

#[tokio::test]
async fn revoking_and_the_audit_find_a_person_in_any_case_and_a_job_is_sent_to_its_binding() {
    let hub = Hub::with(OPERATORS).await;
    let token = hub.issuer.token(json!({"email": "Operator@Example.com"}));
    let person = hub.service.sign_on().verify(&token, "GetCaller").await.unwrap();
    let browser = hub.service.sign_in_browser(&person).await.unwrap();
    let terminal = hub.log_in().await;
    tokens::revoke(&hub.service, NAME, &admin()).await.unwrap();
    assert_eq!(refusal(hub.browser(&browser).await).reason, Reason::Unauthenticated);
    assert_refused(hub.caller(&terminal).await, "was ended");

    let page = hub.service.page(Some(Query { actor: NAME.into(), ..Query::default() }), &admin()).await.unwrap();
    let entries = hub.service.audit(&page, &admin()).await.unwrap().items;
    let mut actors: Vec<&str> = entries.iter().map(|entry| entry.actor.as_str()).collect();
    actors.sort();
    assert_eq!(actors, ["oidc:Operator@Example.com", NAME]);

    assert_refused(tokens::revoke(&hub.service, "github:repo:acme/fleet", &admin()).await, "remove its binding");
}
