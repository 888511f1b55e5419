//! The policies that are applied, and their revisions.

use std::{collections::BTreeMap, sync::LazyLock};

use fastrand::Rng;
use serde_json::json;
use shipshape_crds::Document;

use crate::{cleanup::Breadth, simulation::pick};

const TEAMS: [Option<u8>; 3] = [None, Some(0), Some(1)];
const TTLS: [i64; 3] = [30, 100, 3600];

/// Parsing a policy takes longer than a whole schedule, so that is done once for each selector and TTL.
static BREADTHS: LazyLock<BTreeMap<(Option<u8>, i64), Breadth>> = LazyLock::new(|| {
    let pairs = TEAMS.into_iter().flat_map(|team| TTLS.map(|ttl| (team, ttl)));
    pairs.map(|(team, ttl)| ((team, ttl), parse(team, ttl))).collect()
});

fn parse(team: Option<u8>, ttl: i64) -> Breadth {
    let mut target = json!({"apiVersion": "v1", "kind": "ConfigMap"});
    if let Some(team) = team {
        target["labelSelector"] = json!({"matchLabels": {"team": team.to_string()}});
    }
    let manifest = json!({
        "apiVersion": "gc.kube-zen.io/v1alpha1",
        "kind": "GarbageCollectionPolicy",
        "metadata": {"name": "maps", "namespace": "ci"},
        "spec": {"targetResource": target, "ttl": {"secondsAfterCreation": ttl}},
    });
    let document = Document::parse(&manifest).unwrap();
    let shipshape_crds::Spec::Gc(spec) = &document.spec else { panic!("it is not a clean-up policy") };
    Breadth::of(&document.key, spec, &document.matching())
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spec {
    /// `None` selects the objects of every team.
    pub team: Option<u8>,
    pub ttl: i64,
    pub max_due: Option<u32>,
    /// This is false for a dry run.
    pub deletes: bool,
}

impl Spec {
    pub fn random(random: &mut Rng) -> Self {
        Self {
            team: pick(random, &TEAMS),
            ttl: pick(random, &TTLS),
            max_due: pick(random, &[None, Some(2), Some(4), Some(7), Some(1000)]),
            deletes: random.u8(..8) > 0,
        }
    }

    pub fn breadth(self) -> Breadth {
        let mut breadth = BREADTHS[&(self.team, self.ttl)].clone();
        breadth.max_due = self.max_due;
        breadth.deletes = self.deletes;
        breadth
    }

    /// Whether this selects nothing, at any time, that the other does not.
    pub fn is_within(self, other: Self) -> bool {
        (other.team.is_none() || self.team == other.team) && self.ttl >= other.ttl
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Author {
    Operator,
    /// A deployer, or a commit, may release no hold.
    Deployer,
}

/// A revision of a policy, or one variant of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Revision {
    pub policy: usize,
    pub number: u32,
    /// No other revision or variant has this.
    pub version: usize,
    pub author: Author,
    pub spec: Spec,
    /// It cannot have reached the cluster before this time.
    pub made: i64,
}
