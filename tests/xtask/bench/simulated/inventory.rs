//! What a simulated cluster has: its workloads, its nodes and its waste. All clusters share a few descriptions.

use std::{ops::Range, sync::LazyLock};

use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use shipshape_core::{
    object::Object,
    pods::{Node, Nodes, Pod},
    rightsizing::{
        Brief, Workload,
        savings::{Reservations, Resizes},
    },
    waste::CHECKS,
};
use shipshape_crds::{pod_resources::Amounts, rightsizing::Mode};
use shipshape_proto::v1::{Described, Finding, SurveyResult};

use crate::bench::{
    objects,
    usage::{self, TEAMS},
};

pub const RIGHTSIZING_POLICY: &str = "right-size";
/// One workload in so many is resized in place, and so has savings.
pub const GOVERNED_ONE_IN: usize = 4;
const WORKLOADS_ON_A_NODE: usize = 50;
const WORKLOADS_FOR_A_FINDING: usize = 5;

/// How far a policy has lowered a workload's pod. The pods of a governed workload alternate between two sizes.
#[derive(Clone, Copy)]
enum Sizing {
    AsWritten,
    Lowered,
    LoweredFurther,
}

static POD: LazyLock<Pod> = LazyLock::new(|| Pod::of(&Object(objects::pod(0, 0))));
/// For each team, the JSON of a workload with each `Sizing`.
static DESCRIPTIONS: LazyLock<Vec<[String; 3]>> = LazyLock::new(|| {
    let sizings = [Sizing::AsWritten, Sizing::Lowered, Sizing::LoweredFurther];
    (0..TEAMS).map(|team| sizings.map(|sizing| describe(team, sizing))).collect()
});

fn describe(team: usize, sizing: Sizing) -> String {
    let pod = &*POD;
    let mut workload = Workload::of(pod, &[pod], None, &[], Timestamp::now());
    workload.labels = [("team".into(), usage::namespace(team)), ("tier".into(), "web".into())].into();
    workload.reservations = Reservations::of(pod, &Amounts::default(), &[pod]);
    let saved_millicores = match sizing {
        Sizing::AsWritten => return json!(workload).to_string(),
        Sizing::Lowered => 400,
        Sizing::LoweredFurther => 500,
    };
    let policy = format!("default/{RIGHTSIZING_POLICY}");
    let mut resizes = Resizes { written: pod.load, reserved: pod.load, ..Resizes::default() };
    resizes.written.cpu += saved_millicores;
    workload.reservations.resizes.insert(policy.clone(), resizes);
    workload.brief = Some(Brief { policy, version: "1".into(), mode: Mode::InPlace, ..Brief::default() });
    json!(workload).to_string()
}

pub fn workload(number: usize, is_resized: bool) -> Described {
    let sizing = match (number.is_multiple_of(GOVERNED_ONE_IN), is_resized) {
        (false, _) => Sizing::AsWritten,
        (true, false) => Sizing::Lowered,
        (true, true) => Sizing::LoweredFurther,
    };
    Described { json: DESCRIPTIONS[number % TEAMS][sizing as usize].clone(), ..workload_name(number) }
}

/// Outside a roster, this says that the workload has gone.
pub fn workload_name(number: usize) -> Described {
    Described { namespace: usage::namespace(number), name: usage::workload(number), json: String::new() }
}

pub fn nodes(workloads: usize) -> Vec<Described> {
    let node = Node::of(&Object(json!({"status": objects::node_status()})));
    let named_nodes =
        (0..workloads.div_ceil(WORKLOADS_ON_A_NODE)).map(|number| (objects::node_name(number), node.clone()));
    Nodes::new(named_nodes, [&*POD].into_iter())
        .facts()
        .map(|(name, facts)| Described { name: name.into(), json: json!(facts).to_string(), ..Described::default() })
        .collect()
}

/// The findings are of the first five checks in turn, which are all of namespaced kinds.
pub fn survey(workloads: Range<usize>) -> SurveyResult {
    let now = Timestamp::now();
    let finding = |number: usize| {
        let check = &CHECKS[number % 5];
        Finding {
            r#type: check.finding_type.as_str().into(),
            check: check.name.into(),
            kind: check.kind.into(),
            namespace: usage::namespace(number),
            name: format!("left-over-{number}"),
            reason: check.summary.into(),
            created_at: Some((now - SignedDuration::from_hours(1000)).into()),
            data_bytes: 2048,
            labels: [("team".into(), usage::namespace(number))].into(),
            ..Finding::default()
        }
    };
    let numbers = workloads.start / WORKLOADS_FOR_A_FINDING..workloads.end.div_ceil(WORKLOADS_FOR_A_FINDING);
    SurveyResult { started_at: Some(now.into()), findings: numbers.map(finding).collect(), ..SurveyResult::default() }
}
