//! Counts the pods that a draft policy selects, by what it would do with each next.

use std::collections::BTreeMap;

use jiff::Timestamp;
use shipshape_core::{
    object::ObjectKey,
    pods::{Method, Plan, Wait},
};
use shipshape_crds::Spec;
use shipshape_proto::v1::{PlanItem, PlannedObject};

use super::MOST_EXAMPLES;
use crate::{
    pods::{claims::Claim, reach::is_dry_run},
    policy::Policy,
};

#[derive(Default)]
pub struct Forecast {
    item: PlanItem,
    /// Whether the item is to name every pod that would be changed.
    list_all: bool,
    /// How many pods it would treat in each way, by the verb that the message uses.
    counts: BTreeMap<String, u32>,
    /// Why the first pod that it would not simply change is held back.
    first_obstacle: Option<String>,
}

impl Forecast {
    pub fn new(list_all: bool) -> Self {
        Self { list_all, ..Self::default() }
    }

    pub fn add(&mut self, key: &ObjectKey, claim: Claim, now: Timestamp) {
        self.item.matched += 1;
        let (plan, notes) = match claim {
            Claim::LeftTo(prior) => return self.add_unchanged("leave", format!("{key}: it is left to {prior}")),
            Claim::Own { plan, notes, .. } => (plan, notes),
        };
        match plan {
            Plan::Act(step) => self.add_changed(key, step.method, now),
            // Such a pod waits only for its turn.
            Plan::Waiting(Wait::Trial(_)) => self.add_changed(key, Method::Resize, now),
            Plan::Waiting(wait) => self.add_unchanged("wait for", format!("{key}: {wait}")),
            Plan::Blocked(blocker) => self.add_unchanged("leave", format!("{key}: {blocker}")),
            Plan::Settled => {
                if self.first_obstacle.is_none() {
                    self.first_obstacle = notes.into_iter().next();
                }
            }
        }
    }

    fn add_changed(&mut self, key: &ObjectKey, method: Method, now: Timestamp) {
        self.item.due_now += 1;
        if self.list_all {
            self.item.objects.push(PlannedObject {
                namespace: key.namespace.to_string(),
                name: key.name.to_string(),
                due_at: Some(now.into()),
            });
        }
        if self.item.examples.len() < MOST_EXAMPLES {
            self.item.examples.push(key.to_string());
        }
        *self.counts.entry(method.as_str().to_lowercase()).or_default() += 1;
    }

    fn add_unchanged(&mut self, verb: &str, obstacle: String) {
        *self.counts.entry(verb.into()).or_default() += 1;
        self.first_obstacle.get_or_insert(obstacle);
    }

    pub fn into_plan_item(self, draft: &Policy) -> PlanItem {
        let mut clauses: Vec<String> = vec![];
        if is_dry_run(draft) {
            clauses.push("a dry run".into());
        }
        if !self.counts.is_empty() {
            let counts: Vec<String> = self.counts.iter().map(|(verb, count)| format!("{verb} {count}")).collect();
            clauses.push(format!("it would {}", counts.join(", ")));
        }
        clauses.extend(self.first_obstacle);
        if matches!(&draft.spec, Spec::Rightsizing(spec) if spec.acts() && !spec.resizes()) {
            clauses.push("the sizes are those that new pods would get".into());
        }
        PlanItem { message: clauses.join("; "), ..self.item }
    }
}
