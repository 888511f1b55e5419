//! The expected answers here follow docs/reference/security.md, and are not derived from the table.

use prost::Message;
use serde_json::{Value, json};

use super::{methods::METHODS, *};
use crate::refusal::{Reason, Refusal};

const ROLES: [Role; 6] = [Role::Viewer, Role::Planner, Role::Deployer, Role::Operator, Role::Admin, Role::Sync];

/// A viewer may "read every listing but the tokens and webhooks", explain, plan and run `doctor`.
const READING: &str = "ListClusters ListPolicies ListBudgets ListDeletions ListChanges ListRecommendations \
                       ListRevisions ListAudit GetDelivery GetRollout GetUsage GetOverview GetDeletion GetSavings \
                       CountDeletions Watch Explain Plan Diagnose GetCaller CreateSignInLink ListVolumes ListSavings \
                       ListFindings ListFindingGroups ListSurveys GetCa";
/// A deployer may also change policies, and halt.
const DEPLOYING: &str = "Apply Delete Undo Revert Sync Halt";
/// An operator may also approve, resume, restore, free volumes and read manifests.
const OPERATING: &str = "Resume Approve Restore GetManifest FreeVolume";
/// The role sync may call nothing else.
const SYNCING: &str = "GetCaller Sync";
const SIGNING_IN: &str = "StartLogin FinishLogin Logout";
/// An admin may "also manage clusters, tokens and webhooks".
const CLUSTERS: &str = "AddCluster LabelCluster RemoveCluster AdoptCluster";
const TOKENS: &str = "CreateToken RevokeToken ListTokens CreateJoinToken RevokeJoinToken ListJoinTokens";
const WEBHOOKS: &str = "CreateWebhook DeleteWebhook TestWebhook ListWebhooks";
const AUTHORITIES: &str = "RotateCa RetireCa GetCaStatus";
const OWNERS: &str = "Disown";
/// A team may not "halt, resume, free volumes, run `doctor`".
const NOT_FOR_TEAMS: &str = "Halt Resume Diagnose FreeVolume";

/// The parts of protobuf's descriptors that name methods.
#[derive(Message)]
struct FileSet {
    #[prost(message, repeated, tag = "1")]
    files: Vec<File>,
}

#[derive(Message)]
struct File {
    #[prost(message, repeated, tag = "6")]
    services: Vec<Service>,
}

#[derive(Message)]
struct Service {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, repeated, tag = "2")]
    methods: Vec<Method>,
}

#[derive(Message)]
struct Method {
    #[prost(string, tag = "1")]
    name: String,
}

fn protocol_methods() -> Vec<String> {
    let files = FileSet::decode(shipshape_proto::DESCRIPTORS).unwrap().files;
    let service = files.into_iter().flat_map(|file| file.services).find(|service| service.name == "ClientService");
    let mut names: Vec<String> = service.unwrap().methods.into_iter().map(|method| method.name).collect();
    names.sort();
    names
}

fn caller(role: Role) -> Caller {
    Caller::new("ci".into(), [0; 32], Grant { role, scope: selector("*"), clusters: None, namespaces: None })
}

fn in_dev(caller: Caller) -> Caller {
    Caller { scope: selector("env=dev"), clusters: Some(vec!["dev-1".into()]), ..caller }
}

fn in_shop(caller: Caller) -> Caller {
    Caller { namespaces: Some(vec!["shop".into()]), ..caller }
}

fn selector(text: &str) -> ClusterSelector {
    text.parse().unwrap()
}

/// The message of the refusal, if there is one.
fn refusal<T>(result: Result<T, Refusal>) -> Option<String> {
    let refusal = result.err()?;
    assert_eq!(refusal.reason, Reason::PermissionDenied);
    Some(refusal.message)
}

#[track_caller]
fn assert_refused<T>(result: Result<T, Refusal>, message: &str) {
    assert_eq!(refusal(result).as_deref(), Some(message));
}

fn documented_refusal(caller: &Caller, method: &str) -> Option<String> {
    let is_in = |groups: &[&str]| groups.iter().flat_map(|group| group.split_whitespace()).any(|name| name == method);
    let is_management = is_in(&[CLUSTERS, TOKENS, WEBHOOKS, AUTHORITIES, OWNERS]);
    assert!(is_management || is_in(&[READING, DEPLOYING, OPERATING]), "{method} has no expected answer");
    let has_role = match caller.role {
        Role::Viewer | Role::Planner => is_in(&[READING]),
        Role::Deployer => is_in(&[READING, DEPLOYING]),
        Role::Operator => !is_management,
        Role::Admin => true,
        Role::Sync => is_in(&[SYNCING]),
    };
    let needs = [(READING, "viewer"), (DEPLOYING, "operator or deployer"), (OPERATING, "operator")];
    let needs = needs.into_iter().find(|(group, _)| is_in(&[group])).map_or("admin", |(_, role)| role);
    let purpose = if is_in(&[AUTHORITIES]) { "managing the CA" } else { method };
    let reason = match caller.role {
        role if !has_role => format!("has the role {}, and {purpose} needs {needs}", role.as_str()),
        _ if caller.namespaces.is_some() && (is_management || is_in(&[NOT_FOR_TEAMS])) => {
            format!("is confined to namespace shop, and {method} is for whole clusters")
        }
        _ if caller.clusters.is_some() && is_in(&[WEBHOOKS]) => {
            "is confined to env=dev, and webhooks are for the whole fleet".into()
        }
        _ if caller.clusters.is_some() && is_in(&[OWNERS]) => {
            "is confined to env=dev, and the resources in Git are for the whole fleet".into()
        }
        _ if caller.clusters.is_some() && is_in(&[AUTHORITIES]) => {
            "is confined to env=dev, and certificate authorities are for the whole fleet".into()
        }
        _ => return None,
    };
    Some(format!("token ci {reason}"))
}

#[test]
fn the_table_has_one_row_for_each_method_of_the_protocol_and_no_other() {
    let mut rows: Vec<&str> = METHODS.iter().map(|(method, _)| *method).collect();
    rows.extend(OPEN_METHODS);
    rows.sort();
    assert_eq!(rows, protocol_methods());
}

#[test]
fn the_openapi_document_asks_for_a_token_wherever_the_hub_does() {
    for method in protocol_methods() {
        let operation = &shipshape_proto::OPENAPI_JSON["paths"][format!("/api/v1/rpc/{method}")]["post"];
        // Logout reads the token itself, so that someone whom no binding matches any longer can still sign out.
        let needs_token = needs_credential(&method) || method == "Logout";
        assert_eq!(operation["security"] != json!([]), needs_token, "{method}");
    }
}

#[test]
fn every_role_and_confinement_gets_the_documented_answer_from_every_method() {
    let (checked, open): (Vec<_>, Vec<_>) = protocol_methods().into_iter().partition(|name| needs_credential(name));
    assert!(open.iter().all(|method| SIGNING_IN.split(' ').any(|name| name == method)), "{open:?}");
    for method in checked {
        for role in ROLES {
            for caller in [caller(role), in_dev(caller(role)), in_shop(caller(role)), in_shop(in_dev(caller(role)))] {
                let expected = documented_refusal(&caller, &method);
                assert_eq!(refusal(caller.check_method(&method)), expected, "{method} by {caller:?}");
            }
        }
    }
}

#[test]
fn an_unknown_method_needs_an_admin() {
    let refused = caller(Role::Operator).check_method("Reboot");
    assert_refused(refused, "token ci has the role operator, and Reboot needs admin");
    assert!(in_dev(caller(Role::Admin)).check_method("Reboot").is_ok());
}

#[test]
fn a_role_is_read_from_its_exact_name() {
    for role in ROLES {
        assert_eq!(role.as_str().parse::<Role>().unwrap(), role);
    }
    let error = "Admin".parse::<Role>().unwrap_err();
    assert_eq!(error.message, "\"Admin\" is not a role: use viewer, planner, deployer, operator, admin or sync");
}

#[test]
fn a_team_reaches_only_its_namespaces() {
    let team = in_shop(caller(Role::Operator));
    assert!(team.check_namespace("shop").is_ok());
    assert_refused(
        team.check_namespace("shop-2"),
        "token ci is confined to namespace shop, and shop-2 is outside that",
    );

    let team = Caller { namespaces: Some(vec!["a".into(), "b".into()]), ..team };
    assert!(team.sees_namespace("b"));
    let message = "token ci is confined to namespaces a, b, and what has no namespace is outside that";
    assert_refused(team.check_namespace(""), message);
    assert!(caller(Role::Viewer).check_namespace("").is_ok());
}

#[test]
fn a_token_for_some_clusters_reaches_only_those() {
    let confined = in_dev(caller(Role::Admin));
    let outside = |reason: &str| format!("token ci is confined to env=dev, and {reason}");
    assert!(confined.check_cluster("dev-1").is_ok());
    assert_refused(confined.check_cluster("prod-1"), &outside("cluster prod-1 is outside that"));
    assert!(caller(Role::Viewer).check_cluster("prod-1").is_ok());

    let env = |value: &str| Labels::from([("env".to_owned(), value.to_owned())]);
    assert!(confined.check_labels("new", &env("dev")).is_ok());
    assert_refused(confined.check_labels("dev-1", &env("prod")), &outside("cluster dev-1 would be outside that"));

    assert!(confined.check_reach(&"token x", &selector("env=dev,region=eu")).is_ok());
    assert_refused(confined.check_reach(&"token x", &selector("*")), &outside("token x is for *"));
    assert_refused(confined.check_reach(&"token x", &selector("name=dev-1")), &outside("token x is for name=dev-1"));
}

#[test]
fn a_selector_that_selects_nothing_still_confines() {
    let confined = Caller { clusters: Some(vec![]), ..in_dev(caller(Role::Admin)) };
    assert!(!confined.sees("dev-1"));
    assert!(confined.check_method("ListWebhooks").is_err());
}

#[test]
fn a_team_may_not_change_a_rabbitmq_cluster() {
    let team = in_shop(caller(Role::Operator));
    let message = "token ci is confined to namespace shop, and must use kubectl for a RabbitmqCluster";
    assert_refused(team.check_kind(Kind::RabbitmqCluster), message);
    assert!(team.check_kind(Kind::RightsizingPolicy).is_ok());
    assert!(in_dev(caller(Role::Operator)).check_kind(Kind::RabbitmqCluster).is_ok());
}

fn clean_up_policy(namespace: &str, target: Value) -> Document {
    let manifest = json!({
        "apiVersion": "gc.kube-zen.io/v1alpha1",
        "kind": "GarbageCollectionPolicy",
        "metadata": {"name": "old", "namespace": namespace},
        "spec": {"targetResource": target, "ttl": {"secondsAfterCreation": 3600}},
    });
    Document::parse(&manifest).unwrap()
}

#[test]
fn only_a_teams_policy_is_pinned_to_its_namespace() {
    let policy = clean_up_policy("shop", json!({"apiVersion": "v1", "kind": "Pod"}));
    let pinned = in_shop(caller(Role::Operator)).confine(&policy).unwrap();
    assert_eq!(pinned.to_json()["spec"]["targetResource"]["namespace"], "shop");
    assert_eq!(caller(Role::Operator).confine(&policy).unwrap(), policy);
}

#[test]
fn a_teams_policy_may_not_leave_its_namespace_or_delete_what_confines_the_team() {
    let cases = [
        (clean_up_policy("bank", json!({"apiVersion": "v1", "kind": "Pod"})), "bank is outside that"),
        (
            clean_up_policy("shop", json!({"apiVersion": "v1", "kind": "Pod", "namespace": "*"})),
            "GarbageCollectionPolicy shop/old reaches beyond its own",
        ),
        (
            clean_up_policy("shop", json!({"apiVersion": "v1", "kind": "ResourceQuota"})),
            "may not delete quotas, limit ranges, network policies or RBAC objects, \
             as GarbageCollectionPolicy shop/old would",
        ),
    ];
    for (policy, reason) in cases {
        let message = format!("token ci is confined to namespace shop, and {reason}");
        assert_refused(in_shop(caller(Role::Operator)).confine(&policy), &message);
        assert!(caller(Role::Operator).confine(&policy).is_ok());
    }
}

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// Makes a policy for `kind` twice: with `patch` in its spec, and with `patch` in an override.
fn with_patch(kind: &str, patch: &Value) -> [Document; 2] {
    let template = json!({
        "apiVersion": "gc.kube-zen.io/v1alpha1",
        "kind": "GarbageCollectionPolicy",
        "metadata": {"namespace": "shop"},
        "spec": {"targetResource": {"apiVersion": "v1", "kind": kind}, "retain": {"newest": 1}},
    });
    let fleet_policy = json!({
        "apiVersion": "shipshape.dev/v1alpha1",
        "kind": "FleetPolicy",
        "metadata": {"name": "old"},
        "spec": {"clusters": "*", "template": template, "overrides": [{"clusters": "name=east", "patch": patch}]},
    });
    let overridden = Document::parse(&fleet_policy).unwrap();
    [overridden.variant_for("east", &Labels::new()).unwrap(), overridden]
}

fn expression(text: &str) -> Value {
    json!({"conditions": {"expression": text}})
}

#[test]
fn only_an_operator_may_plan_or_apply_a_policy_that_reads_the_data_of_secrets() {
    let last_applied = format!("metadata.annotations['{LAST_APPLIED}']");
    let mut patches = vec![
        json!({"conditions": {"and": [{"fieldPath": "data.pw", "value": "YQ=="}]}}),
        json!({"conditions": {"and": [{"fieldPath": "{$['stringData'].pw}"}]}}),
        json!({"conditions": {"and": [{"fieldPath": last_applied, "value": "a"}]}}),
        json!({"conditions": {"hasAnnotations": [{"key": LAST_APPLIED, "value": "a"}]}}),
        json!({"conditions": {"hasAnnotations": [{"key": "kapp.k14s.io/original", "value": "a"}]}}),
        json!({"targetResource": {"fieldSelector": {"data.pw": "YQ=="}}}),
        json!({"retain": {"groupBy": "data.pw"}}),
        json!({"ttl": {"fieldPath": "data.pw"}}),
        json!({"ttl": {"fieldPath": "data.pw", "mappings": {"YQ==": 1}}}),
        json!({"ttl": {"relativeTo": "data.pw", "secondsAfter": 1}}),
        json!({"ttl": {"relativeTo": ["metadata.labels.at", "data.pw"], "secondsAfter": 1}}),
        json!({"ttl": {"relativeTo": "metadata.creationTimestamp", "fieldPath": "data.pw"}}),
        expression(&format!("object.{last_applied}.contains('a')")),
    ];
    let expressions = [
        "object.data.pw > 'm'",
        "has(object.data.pw)",
        "size(object.data.pw) > 8",
        "object['da' + 'ta'].pw > 'm'",
        "dyn(object).data.pw > 'm'",
        "[object].exists(o, o.data.pw > 'm')",
        "{'a': object}.a.data.pw > 'm'",
        "(true ? object : object).data.pw > 'm'",
        "object.exists(key, object[key] == {'pw': 'YQ=='})",
        "object.metadata.annotations == {'a': 'b'}",
        "object.metadata.annotations.exists(key, object.metadata.annotations[key].contains('a'))",
        "object.data.pw in object.metadata.labels",
        "object.metadata.labels[object.data.pw] == 'a'",
    ];
    patches.extend(expressions.map(expression));
    for patch in patches {
        for policy in with_patch("Secret", &patch) {
            for role in ROLES {
                let refusal = caller(role).confine(&policy).err();
                assert_eq!(refusal.is_none(), matches!(role, Role::Operator | Role::Admin), "{role:?} {patch}");
                assert!(refusal.is_none_or(|refusal| refusal.message.contains("the data of Secrets")));
            }
        }
        for policy in with_patch("ConfigMap", &patch) {
            caller(Role::Planner).confine(&policy).unwrap();
        }
    }
}

#[test]
fn a_planner_may_go_by_the_labels_type_and_other_annotations_of_secrets() {
    let patches = [
        json!({"targetResource": {"fieldSelector": {"type": "helm.sh/release.v1"}}}),
        json!({"retain": {"groupBy": "metadata.labels.name"}}),
        json!({"ttl": {"fieldPath": "metadata.annotations['example.com/ttl']"}}),
        json!({"conditions": {"hasAnnotations": [{"key": "data"}], "unreferenced": true}}),
        expression("object.type == 'Opaque' && object.metadata.name.startsWith('data')"),
        expression("has(object.metadata.annotations) && 'a' in object.metadata.annotations"),
        expression("object.metadata.annotations['example.com/data'] == 'a' || size(object.metadata.annotations) == 0"),
        expression("object.metadata.annotations.exists(key, key.startsWith('example.com/'))"),
        expression("object.metadata.ownerReferences.all(owner, owner.kind == 'Job')"),
    ];
    for patch in patches {
        for policy in with_patch("Secret", &patch) {
            assert!(caller(Role::Planner).confine(&policy).is_ok(), "{patch}");
        }
    }
}

#[test]
fn a_refusal_of_a_ca_command_names_no_method() {
    let refused = caller(Role::Viewer).check_method("GetCaStatus");
    assert_refused(refused, "token ci has the role viewer, and managing the CA needs admin");
}
