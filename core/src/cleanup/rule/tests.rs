use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::yaml;

pub const CREATED: &str = "2026-01-01T00:00:00Z";
pub const PLAIN: NamespaceFacts = NamespaceFacts { keep: Keep::No, labels: shipshape_crds::selector::Labels::new() };

/// A rule on ConfigMaps everywhere that are labelled `temp: "yes"`.
pub fn rule(seconds: i64) -> Rule {
    let target = "{apiVersion: v1, kind: ConfigMap, labelSelector: {matchLabels: {temp: 'yes'}}}";
    Rule {
        spec: yaml(&format!("{{targetResource: {target}, ttl: {{secondsAfterCreation: {seconds}}}}}")),
        resource: Resource::new("v1", "ConfigMap", "configmaps", true),
        scope: Scope::Everywhere,
        protections: Arc::new(Protections {
            own_namespace: "shipshape-system".into(),
            allow_system_namespaces: false,
            protected_namespaces: vec![],
            unarchived_kinds: vec![],
        }),
    }
}

/// An object that [`rule`] selects, with some of its metadata replaced.
pub fn object(metadata: &str) -> Object {
    let mut base = json!({
        "name": "a", "namespace": "team", "uid": "1", "resourceVersion": "1",
        "creationTimestamp": CREATED, "labels": {"temp": "yes"},
    });
    for (key, value) in yaml::<serde_json::Map<String, Value>>(metadata) {
        base[key] = value;
    }
    Object(json!({"metadata": base}))
}

fn now() -> Timestamp {
    "2026-01-01T00:10:00Z".parse().unwrap()
}

pub fn due(at: &str) -> Verdict {
    Verdict::Due { at: at.parse().unwrap() }
}

#[test]
fn an_object_is_due_unless_something_keeps_it() {
    let on_time = due("2026-01-01T00:01:00Z");
    let keep = Verdict::Keep;
    let table = [
        ("{}", on_time.clone()),
        ("labels: {temp: 'no'}", keep(KeepReason::NotSelected)),
        ("labels: null", keep(KeepReason::NotSelected)),
        (
            "deletionTimestamp: '2026-01-01T00:00:05Z'",
            keep(KeepReason::Terminating { since: "2026-01-01T00:00:05Z".parse().unwrap() }),
        ),
        ("creationTimestamp: null", keep(KeepReason::Unreadable("metadata.creationTimestamp is not a time".into()))),
        (
            "creationTimestamp: '1970-01-01T00:00:00Z'",
            keep(KeepReason::Unreadable("metadata.creationTimestamp is not a time".into())),
        ),
        ("namespace: kube-system", keep(KeepReason::SystemNamespace)),
        ("namespace: shipshape-system", keep(KeepReason::OwnNamespace)),
        ("labels: {temp: 'yes', app.kubernetes.io/part-of: shipshape}", keep(KeepReason::Shipshape)),
        ("labels: {temp: 'yes', shipshape.dev/keep: 'true'}", keep(KeepReason::Marked)),
        ("annotations: {shipshape.dev/keep: 'next week'}", keep(KeepReason::Marked)),
        ("annotations: {shipshape.dev/keep: ''}", keep(KeepReason::Marked)),
        ("annotations: {shipshape.dev/keep: '26-03-01'}", keep(KeepReason::Marked)),
        ("annotations: {shipshape.dev/keep: 'false'}", on_time.clone()),
        ("annotations: {shipshape.dev/keep: '2025-01-01'}", on_time),
        ("annotations: {shipshape.dev/keep: '2026-03-01'}", due("2026-03-02T00:00:00Z")),
        ("annotations: {shipshape.dev/keep: '2026-03-01T12:00:00+01:00'}", due("2026-03-01T11:00:00Z")),
    ];
    for (metadata, verdict) in table {
        assert_eq!(rule(60).judge(&object(metadata), Some(&PLAIN), now()), verdict, "{metadata}");
    }
}

#[test]
fn platforms_namespaces_are_protected_and_their_lookalikes_are_not() {
    let protections = Protections {
        own_namespace: "ops".into(),
        allow_system_namespaces: false,
        protected_namespaces: vec!["infra-*".parse().unwrap(), "kube-flannel".parse().unwrap()],
        unarchived_kinds: vec![],
    };
    let allowing = Protections { allow_system_namespaces: true, ..protections.clone() };
    let system = "kube-system openshift openshift-config gke-managed-system gmp-system aks-command gatekeeper-system \
                  amazon-cloudwatch cattle-system cattle-fleet-system fleet-default";
    let ordinary = "default openshifty my-openshift-app gke-prod aks-demo azure-vote aws-billing amazon-orders eks-test \
                    fleet-api cattle kubeflow billing-system shipshape-demo infra";
    let table = [
        (system, Err(KeepReason::SystemNamespace), Ok(())),
        (ordinary, Ok(()), Ok(())),
        ("ops shipshape-system shipshape-hub", Err(KeepReason::OwnNamespace), Err(KeepReason::OwnNamespace)),
        ("infra-dns kube-flannel", Err(KeepReason::ProtectedNamespace), Err(KeepReason::ProtectedNamespace)),
    ];
    for (names, by_default, when_allowed) in table {
        for name in names.split(' ') {
            assert_eq!(protections.check_namespace(name), by_default, "{name}");
            assert_eq!(allowing.check_namespace(name), when_allowed, "{name}");
        }
    }
}

#[test]
fn a_ttl_that_is_not_positive_or_would_overflow_never_ends() {
    for seconds in [0, -1, i64::MIN, i64::MAX] {
        assert_eq!(rule(seconds).judge(&object("{}"), Some(&PLAIN), now()), Verdict::Keep(KeepReason::NeverExpires));
    }
}

#[test]
fn a_kept_or_unseen_namespace_keeps_its_contents() {
    let judge = |namespace: Option<&NamespaceFacts>| rule(60).judge(&object("{}"), namespace, now());
    let marked = |value| NamespaceFacts::of(&object(&format!("annotations: {{shipshape.dev/keep: '{value}'}}")));
    assert_eq!(judge(None), Verdict::Keep(KeepReason::NamespaceUnknown));
    assert_eq!(judge(Some(&marked("true"))), Verdict::Keep(KeepReason::NamespaceMarked));
    assert_eq!(judge(Some(&marked("2026-02-01"))), due("2026-02-02T00:00:00Z"));
}

#[test]
fn shipshapes_own_namespace_kinds_and_definitions_stay() {
    let table = [
        (Resource::namespaces(), "shipshape-system", Verdict::Keep(KeepReason::OwnNamespace)),
        (Resource::namespaces(), "kube-public", Verdict::Keep(KeepReason::SystemNamespace)),
        (Resource::namespaces(), "preview", due("2026-01-01T00:01:00Z")),
        (Resource::crds(), "podresourcepolicies.resources.example.com", Verdict::Keep(KeepReason::Shipshape)),
        (shipshape_crds::Kind::ClusterGarbageCollectionPolicy.into(), "p", Verdict::Keep(KeepReason::Shipshape)),
        (shipshape_crds::Kind::FleetBudget.into(), "all", Verdict::Keep(KeepReason::Shipshape)),
        (Resource::crds(), "fleetpolicies.shipshape.dev", Verdict::Keep(KeepReason::Shipshape)),
    ];
    for (resource, name, verdict) in table {
        let object = object(&format!("{{name: {name}, namespace: null}}"));
        assert_eq!(Rule { resource, ..rule(60) }.judge(&object, None, now()), verdict, "{name}");
    }
}

/// The verdict of a policy with the fields in `spec` on an object with `fields`. It is a time, without the date if that
/// is the day of creation, or the reason for keeping the object.
fn verdict(spec: &str, fields: &str) -> String {
    let mut whole = json!({"targetResource": {"apiVersion": "v1", "kind": "Any"}, "ttl": {"secondsAfterCreation": 60}});
    for (name, value) in yaml::<serde_json::Map<String, Value>>(spec) {
        whole[name] = value;
    }
    let mut fields: serde_json::Map<String, Value> = yaml(fields);
    let mut object = object(&fields.remove("metadata").unwrap_or(json!({})).to_string());
    for (name, value) in fields {
        object.0[name] = value;
    }
    let resource =
        if object.0["kind"] == "Job" { Resource::new("batch/v1", "Job", "jobs", true) } else { Resource::pods() };
    let namespace = NamespaceFacts { labels: [("env".into(), "dev".into())].into(), ..PLAIN };
    let rule = Rule { spec: serde_json::from_value(whole).unwrap(), resource, ..rule(0) };
    match rule.judge(&object, Some(&namespace), now()) {
        Verdict::Due { at } => at.to_string().replace("2026-01-01T", "").replace('Z', ""),
        Verdict::Keep(reason) => reason.to_string(),
    }
}

fn assert_verdicts(spec: &str, table: &[(&str, &str)]) {
    for (fields, expected) in table {
        let found = verdict(spec, fields);
        assert!(found.starts_with(expected), "{spec} on {fields}: {found}");
    }
}

const NEVER: &str = "its TTL never ends";
const ON_TIME: &str = "00:01:00";
const UNMET: &str = "a condition does not hold";

#[test]
fn a_field_may_hold_seconds_a_duration_a_time_or_forever() {
    let table = [
        ("ttl: 90", "00:01:30"),
        ("ttl: '90'", "00:01:30"),
        ("ttl: 90m", "01:30:00"),
        ("ttl: 1h30m", "01:30:00"),
        ("ttl: 0.5s", "00:00:01"),
        ("ttl: ' 1.5h '", "01:30:00"),
        ("ttl: 7d", "2026-01-08T00:00:00"),
        ("ttl: 2w", "2026-01-15T00:00:00"),
        ("ttl: '2026-02-03'", "2026-02-03T00:00:00"),
        ("ttl: '2026-02-03T04:05'", "2026-02-03T04:05:00"),
        ("ttl: '2026-02-03T040506Z'", "2026-02-03T04:05:06"),
        ("ttl: '2026-02-03T04:05:06+02:00'", "2026-02-03T02:05:06"),
        ("ttl: forever", NEVER),
        ("ttl: 0", NEVER),
        ("ttl: 0s", NEVER),
        ("ttl: -5m", NEVER),
        ("ttl: '99999999999999999999999'", NEVER),
        ("ttl: 99999999999999999999999w", NEVER),
        ("other: 1", "ttl is missing"),
        ("ttl: [1]", "ttl is a list"),
    ];
    assert_verdicts("ttl: {fieldPath: ttl}", &table);
    for bad in [
        "''",
        "soon",
        "1M",
        "5ms",
        "1h30",
        "h",
        "'-'",
        "1é",
        "1.2.3h",
        "true",
        "'02/03/2026'",
        "'0001-01-01T00:00:00Z'",
        "'1970-01-01'",
    ] {
        assert_verdicts("ttl: {fieldPath: ttl}", &[(&format!("ttl: {bad}"), "ttl is not seconds")]);
    }
}

#[test]
fn a_default_covers_other_values_and_never_a_missing_field() {
    let table = [
        ("v: HIGH", "00:02:00"),
        ("v: 7", "00:00:07"),
        ("v: KEEP", NEVER),
        ("v: other", ON_TIME),
        ("w: 1", "v is missing"),
    ];
    assert_verdicts("ttl: {fieldPath: v, mappings: {HIGH: 120, '7': 7, KEEP: 0, default: 60}}", &table);
    assert_verdicts("ttl: {fieldPath: v, mappings: {HIGH: 120, '7': 7, KEEP: 0}, default: 60}", &table);
    assert_verdicts(
        "ttl: {fieldPath: v, mappings: {HIGH: 120}}",
        &[("v: other", "v has a value that the mappings lack")],
    );
}

#[test]
fn a_relative_ttl_needs_one_true_time() {
    let table = [
        ("at: '2026-01-01T05:00:00Z'", "05:00:00"),
        ("at: '0001-01-01T00:00:00Z'", "at is not a true"),
        ("at: '1970-01-01T01:00:00+01:00'", "at is not a true"),
        ("at: 20260101", "at is not a true"),
        ("at: null", "at is missing"),
    ];
    assert_verdicts("ttl: {relativeTo: at, secondsAfter: 0}", &table);
    assert_verdicts("ttl: {relativeTo: at, secondsAfter: -1}", &[(table[0].0, NEVER)]);
    assert_verdicts("ttl: {relativeTo: at, secondsAfter: 9223372036854775807}", &[(table[0].0, NEVER)]);
    let two = "l: [{k: a, at: '2026-01-01'}, {k: a, at: '2026-01-02'}]";
    assert!(verdict("ttl: {relativeTo: 'l[?(@.k==\"a\")].at', secondsAfter: 1}", two).ends_with("has several values"));
}

#[test]
fn scalars_compare_by_text_and_a_missing_field_passes_only_does_not_exist() {
    // For a field that is 0, 1, a list, and missing.
    let table = [
        ("operator: Equals, value: '0'", [true, false, false, false]),
        ("value: 0", [true, false, false, false]),
        ("operator: NotEquals, value: 0", [false, true, false, false]),
        ("values: [1, 2]", [false, true, false, false]),
        ("operator: NotIn, values: ['1']", [true, false, false, false]),
        ("operator: Exists", [true, true, true, false]),
        ("operator: DoesNotExist", [false, false, false, true]),
    ];
    for (test, expected) in table {
        let spec = format!("conditions: {{and: [{{fieldPath: f, {test}}}]}}");
        assert_eq!(
            ["f: 0", "f: '1'", "f: [0]", "g: 0"].map(|fields| verdict(&spec, fields) == ON_TIME),
            expected,
            "{test}"
        );
    }
}

#[test]
fn every_condition_must_hold() {
    let spec = "conditions: {phase: [Failed], hasLabels: [{key: temp}], hasAnnotations: [{key: ok, value: true}]}";
    let table = [
        ("{status: {phase: Failed}, metadata: {annotations: {ok: 'true'}}}", ON_TIME),
        ("{status: {phase: Running}, metadata: {annotations: {ok: 'true'}}}", UNMET),
        ("{status: {phase: Failed}, metadata: {annotations: {ok: 'true'}, labels: {}}}", UNMET),
        ("{status: {phase: Failed}}", "a condition does not hold: annotations['ok'] Equals \"true\""),
    ];
    assert_verdicts(spec, &table);
}

#[test]
fn a_jobs_phase_is_in_its_conditions() {
    let job = |name: &str, status: &str| {
        format!("{{kind: Job, status: {{conditions: [{{type: {name}, status: '{status}'}}]}}}}")
    };
    let jobs = [job("Complete", "True"), job("Complete", "False"), job("Failed", "True"), job("Suspended", "True")];
    let due =
        |phase: &str| jobs.each_ref().map(|job| verdict(&format!("conditions: {{phase: [{phase}]}}"), job) == ON_TIME);
    assert_eq!(due("Succeeded"), [true, false, false, false]);
    assert_eq!(due("Failed"), [false, false, true, false]);
}

#[test]
fn field_and_namespace_selectors_narrow_the_target() {
    let target = |selector: &str| format!("targetResource: {{apiVersion: v1, kind: Any, {selector}}}");
    let unselected = "the policy does not select it";
    for selector in ["fieldSelector: {spec.size: '3'}", "fieldSelector: {matchFields: {spec.size: 3}}"] {
        assert_verdicts(
            &target(selector),
            &[("spec: {size: 3}", ON_TIME), ("spec: {size: 4}", unselected), ("{}", unselected)],
        );
    }
    assert_verdicts(&target("namespaceSelector: {matchLabels: {env: dev}}"), &[("{}", ON_TIME)]);
    assert_verdicts(&target("namespaceSelector: {matchLabels: {env: prod}}"), &[("{}", unselected)]);
}

#[test]
fn an_expression_on_the_time_gives_the_second_at_which_it_comes_true() {
    let table = [
        ("at: '2025-01-01T00:00:00Z'", ON_TIME),
        ("at: '2026-01-01T07:08:09Z'", "08:08:09"),
        ("{}", "the expression fails"),
    ];
    assert_verdicts("conditions: {expression: \"now - timestamp(object.at) >= duration('1h')\"}", &table);
    assert_verdicts("conditions: {expression: 'object.size > 1'}", &[("size: 2", ON_TIME), ("size: 1", UNMET)]);
}

#[test]
fn a_finalizer_is_added_once_and_waited_for() {
    let spec = "behavior: {finalizer: a.io/f}";
    let mut object = object("finalizers: [b.io/other]");
    let patch = finalizer::patch(&object, "a.io/f").unwrap();
    assert_eq!(patch["metadata"]["finalizers"], json!(["b.io/other", "a.io/f"]));
    assert!(verdict(spec, &patch.to_string()).starts_with("it is due, and waits"));
    object.0["metadata"]["annotations"] = patch["metadata"]["annotations"].clone();
    assert_eq!(verdict(spec, &object.0.to_string()), ON_TIME);
    assert_eq!(finalizer::patch(&object, "a.io/f"), None);
    object.0["metadata"]["uid"] = json!("a copy");
    assert!(finalizer::patch(&object, "a.io/f").is_some());
}

#[test]
fn only_vetoed_kinds_are_not_archived() {
    let archives = |kind: &str, veto: &str| {
        let protections =
            Protections { unarchived_kinds: vec![veto.into()], ..Protections::clone(&rule(1).protections) };
        protections.may_archive(&Resource::new("v1", kind, "widgets", true))
    };
    assert!(archives("Widget", "ConfigMap"));
    assert!(archives("Secret", ""));
    for veto in ["*", "widget", "widgets.a.io"] {
        assert!(!archives("Widget", veto), "{veto}");
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn no_value_overflows_or_makes_an_object_due_before_its_ttl(number: i64, unit in 0usize..6) {
        let (suffix, seconds) = [("", 1), ("s", 1), ("m", 60), ("h", 3600), ("d", 86_400), ("w", 604_800)][unit];
        for number in [number, number % 1000] {
            let spec = yaml("{targetResource: {apiVersion: v1, kind: A}, ttl: {fieldPath: metadata.name}}");
            let expected = number.checked_mul(seconds).filter(|ttl| *ttl > 0).and_then(|ttl| {
                CREATED.parse::<Timestamp>().unwrap().checked_add(SignedDuration::from_secs(ttl)).ok()
            });
            let object = object(&format!("name: '{number}{suffix}'"));
            let found = Rule { spec, ..rule(0) }.judge(&object, Some(&PLAIN), now());
            prop_assert_eq!(found, expected.map_or(Verdict::Keep(KeepReason::NeverExpires), |at| Verdict::Due { at }));
        }
    }

    #[test]
    fn a_keep_mark_that_is_no_date_keeps(mark in "[^0-9]*") {
        let mut object = object("{}");
        object.0["metadata"]["annotations"] = json!({"shipshape.dev/keep": mark});
        let found = rule(1).judge(&object, Some(&PLAIN), now());
        prop_assert!(mark == "false" || found == Verdict::Keep(KeepReason::Marked));
    }
}

#[test]
fn the_first_start_that_is_present_counts_and_the_object_may_give_its_own_length() {
    let starts = "relativeTo: [spec.deployed, metadata.creationTimestamp]";
    let table = [
        ("{}", "00:01:00"),
        ("spec: {deployed: '2026-01-01T05:00:00Z'}", "05:01:00"),
        ("spec: {deployed: '2026-01-01T05:00:00Z', ttl: 2h}", "07:00:00"),
        ("spec: {ttl: '2026-01-01T09:00:00Z'}", "09:00:00"),
        ("spec: {deployed: yesterday}", "spec.deployed is not a true date"),
        ("spec: {ttl: soon}", "spec.ttl is not seconds"),
        ("spec: {ttl: forever}", "its TTL never ends"),
        ("spec: {ttl: 0}", "its TTL never ends"),
    ];
    assert_verdicts(&format!("ttl: {{{starts}, fieldPath: spec.ttl, secondsAfter: 60}}"), &table);
    assert_verdicts(&format!("ttl: {{{starts}, fieldPath: spec.ttl}}"), &[("{}", "spec.ttl is missing")]);
    assert_verdicts("ttl: {relativeTo: [a, b], secondsAfter: 1}", &[("{}", "a or else b is missing")]);
}

#[test]
fn what_has_an_owner_or_is_kubernetes_or_helms_own_is_referenced_and_one_without_its_group_is_kept() {
    let unmet = |why| format!("a condition does not hold: {why}");
    assert_verdicts(
        "conditions: {unreferenced: true}",
        &[
            ("{}", "not all that could use it"),
            ("metadata: {ownerReferences: [{kind: Certificate, name: tls}]}", &unmet("Certificate tls owns it")),
            ("metadata: {name: kube-root-ca.crt}", &unmet("Kubernetes manages")),
            ("type: kubernetes.io/service-account-token", &unmet("Kubernetes manages")),
            ("type: helm.sh/release.v1", &unmet("Helm manages")),
            ("metadata: {labels: {owner: helm}}", &unmet("Helm manages")),
        ],
    );
    assert_verdicts("retain: {newest: 1, groupBy: spec.app}", &[("{}", "spec.app is missing")]);
}

#[test]
fn a_deletion_reads_the_object_again_only_for_a_timed_expression_or_a_finalizer() {
    let table = [
        ("{}", "{}", false),
        ("{expression: \"object.metadata.name == 'a'\"}", "{}", false),
        ("{expression: 'timestamp(object.metadata.creationTimestamp) < now'}", "{}", true),
        ("{}", "{finalizer: example.com/backup}", true),
    ];
    for (conditions, behavior, reads_body) in table {
        let spec = format!(
            "{{targetResource: {{apiVersion: v1, kind: ConfigMap}}, ttl: {{secondsAfterCreation: 1}},
              conditions: {conditions}, behavior: {behavior}}}"
        );
        let rule = Rule { spec: yaml(&spec), ..rule(1) };
        assert!(rule.needs_body());
        assert_eq!(rule.reads_body(), reads_body, "{spec}");
    }
}
