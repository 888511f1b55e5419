//! A simulated agent's answers. Some clusters have a held policy and a retained volume, so that the console has both.

use jiff::{SignedDuration, Timestamp};
use shipshape_proto::v1::{Answer, HoldListing, PlanItem, Question, RetainedVolume, question::Subject};

use crate::bench::objects;

pub const HELD_POLICY: &str = "policy-1";
pub const RETAINED_VOLUME: &str = "volume-0";
const HELD_OBJECTS: usize = 60;

/// A plan selects nothing, and any other question gets an answer with nothing in it.
pub(super) fn answer(question: &Question, needs_attention: bool) -> Answer {
    let empty = Answer { id: question.id, ..Answer::default() };
    match &question.subject {
        Some(Subject::Plan(plan)) => Answer { plan: vec![PlanItem::default(); plan.documents.len()], ..empty },
        Some(Subject::Hold(_)) if needs_attention => Answer { hold: Some(hold()), ..empty },
        Some(Subject::Volumes(_)) if needs_attention => Answer { volumes: vec![volume()], ..empty },
        _ => empty,
    }
}

fn hold() -> HoldListing {
    HoldListing {
        id: "only".into(),
        cause: "more than maxDue fell due at once".into(),
        kind: "ConfigMap".into(),
        objects: (0..HELD_OBJECTS).map(|number| format!("default/{}", objects::config_map_name(number))).collect(),
        ..HoldListing::default()
    }
}

fn volume() -> RetainedVolume {
    RetainedVolume {
        name: RETAINED_VOLUME.into(),
        size: "10Gi".into(),
        namespace: "default".into(),
        claim: "data".into(),
        kept_until: Some((Timestamp::now() + SignedDuration::from_hours(100)).into()),
        reclaim_policy: "Delete".into(),
        phase: "Released".into(),
        ..RetainedVolume::default()
    }
}
