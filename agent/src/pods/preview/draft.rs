//! Answers `plan` for one sizing policy.
//!
//! Advice depends on the policy that it was made under, so the hub's present advice says nothing of a draft. The first
//! answer describes the workloads that the draft would govern, and the hub asks again with its advice on them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use prost::Message;
use serde_json::json;
use shipshape_core::{
    object::ObjectKey,
    pods::{Node, Plan, Pod},
    reach::Scope,
    rightsizing::{QuotaTally, Sized, Workload, load_at},
};
use shipshape_crds::{Document, PolicyKey, Spec};
use shipshape_proto::v1::{Described, PlanItem};

use super::{
    forecast::Forecast,
    sizes::{PodOutlook, SizeTable},
};
use crate::{
    advice_cache::AdviceByWorkload,
    cluster::{Cache, Cursor, TimeSlice, drain_slice},
    pods::{NotReady, Sizer, SizingError, claims::Claim, survey::Survey},
    policy::Policy,
};

#[derive(Default)]
pub struct DraftPlan {
    pub item: PlanItem,
    /// Set if some workloads have no advice under the draft, so that `item` is not the whole truth. It has as many of
    /// their descriptions as there was room for.
    pub unadvised: Option<Vec<Described>>,
}

impl Sizer {
    /// The policies that would run if these documents were applied together.
    pub fn policies_with_drafts(&self, documents: &[Document]) -> Vec<Arc<Policy>> {
        let mut policies = self.policies.running().borrow().clone();
        for Document { key, spec, .. } in documents {
            if matches!(spec, Spec::PodResources(_) | Spec::Rightsizing(_)) {
                policies = Policy::with_draft(key.clone(), spec.clone(), &policies);
            }
        }
        policies
    }

    /// What the draft with this key would do. This does not make the dry runs that come before a disruption.
    ///
    /// `running` is from [`Self::policies_with_drafts`], and `room` is the number of bytes left for descriptions. The
    /// pods that it would change are named only with `list_all`.
    pub async fn plan(
        &self,
        key: &PolicyKey,
        running: &[Arc<Policy>],
        advice: &[Described],
        room: usize,
        list_all: bool,
    ) -> Result<DraftPlan, SizingError> {
        let Some(draft) = running.iter().find(|policy| policy.key == *key) else { return Ok(DraftPlan::default()) };
        let advice = Arc::new(read_advice(advice).await);
        let nodes = self.watch_nodes();
        loop {
            let scope = match self.with_survey(draft, |_, scope| scope).await? {
                Ok(scope) => scope,
                Err(error) => {
                    let item = PlanItem { message: error.to_string(), ..PlanItem::default() };
                    return Ok(DraftPlan { item, unadvised: None });
                }
            };
            let planner = Planner { sizer: self, draft, running, nodes: &nodes, scope: &scope, advice: &advice };
            match planner.plan(room, list_all).await {
                Ok(plan) => return Ok(plan),
                Err(NotReady::Failed(error)) => return Err(error),
                Err(NotReady::TooSoon) => {}
            }
        }
    }
}

/// A workload whose advice cannot be read gets empty advice, as it would get none if the policy ran.
async fn read_advice(described: &[Described]) -> AdviceByWorkload {
    let mut advice = AdviceByWorkload::new();
    let mut slice = TimeSlice::begin();
    for Described { namespace, name, json } in described {
        let workload = ObjectKey { namespace: namespace.as_str().into(), name: name.as_str().into() };
        advice.insert(workload, Arc::new(serde_json::from_str(json).unwrap_or_default()));
        slice.yield_if_over().await;
    }
    advice
}

struct Planner<'a> {
    sizer: &'a Sizer,
    draft: &'a Arc<Policy>,
    running: &'a [Arc<Policy>],
    nodes: &'a Cache<Node>,
    scope: &'a Scope,
    advice: &'a Arc<AdviceByWorkload>,
}

/// What the draft would do with the pods that have been looked at so far.
struct Totals {
    forecast: Forecast,
    table: SizeTable,
    /// By namespace.
    quotas: BTreeMap<String, QuotaTally>,
    with_pods: BTreeSet<ObjectKey>,
}

impl Planner<'_> {
    async fn plan(&self, room: usize, list_all: bool) -> Result<DraftPlan, NotReady> {
        Ok(DraftPlan { item: self.item(list_all).await?, unadvised: self.unadvised(room).await? })
    }

    /// Calls `slice` until it returns true, each time with a new survey. Other tasks run in between.
    async fn in_slices(&self, mut slice: impl FnMut(&Survey) -> bool) -> Result<(), NotReady> {
        let survey = || Ok::<_, NotReady>(self.sizer.survey(self.nodes)?.with_draft_advice(self.advice.clone()));
        while !survey().map(|survey| slice(&survey))? {
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    fn applies_advice(&self) -> bool {
        matches!(&self.draft.spec, Spec::Rightsizing(spec) if spec.sizes_new_pods())
    }

    async fn unadvised(&self, room: usize) -> Result<Option<Vec<Described>>, NotReady> {
        if !self.applies_advice() {
            return Ok(None);
        }
        let path = self.draft.key.path();
        let mut workloads = self.sizer.group_by_workload(self.scope).await.by_workload;
        workloads.retain(|workload, _| !self.advice.contains_key(workload));
        let mut workloads = workloads.into_iter();
        let mut descriptions = vec![];
        let mut bytes = 0;
        let mut add = |survey: &Survey, workload: ObjectKey, pod_keys: &[ObjectKey]| {
            let facts = self.sizer.describe(&workload, pod_keys, &survey.pods, &survey.nodes, self.running);
            let is_governed = |facts: &Workload| facts.brief.as_ref().is_some_and(|brief| brief.policy == path);
            let Some(facts) = facts.filter(is_governed) else { return };
            let json = json!(facts).to_string();
            let described = Described { namespace: workload.namespace.into(), name: workload.name.into(), json };
            bytes += described.encoded_len();
            if bytes <= room {
                descriptions.push(described);
            }
        };
        self.in_slices(|survey| drain_slice(&mut workloads, |(workload, pod_keys)| add(survey, workload, &pod_keys)))
            .await?;
        Ok((bytes > 0).then_some(descriptions))
    }

    async fn item(&self, list_all: bool) -> Result<PlanItem, NotReady> {
        let mut totals = Totals {
            forecast: Forecast::new(list_all),
            table: SizeTable::default(),
            quotas: BTreeMap::new(),
            with_pods: BTreeSet::new(),
        };
        let mut cursor = Cursor::over(self.scope);
        self.in_slices(|survey| cursor.advance(&survey.pods, |key, pod| self.add_pod(survey, key, pod, &mut totals)))
            .await?;
        let Totals { forecast, mut table, with_pods, .. } = totals;
        if self.applies_advice() {
            let mut without_pods = self.sizer.workloads().with_template(self.scope);
            without_pods.retain(|workload| !with_pods.contains(workload));
            let mut workloads = without_pods.into_iter();
            self.in_slices(|survey| {
                drain_slice(&mut workloads, |workload| self.add_template(survey, &workload, &mut table))
            })
            .await?;
        }
        Ok(table.into_plan_item(forecast.into_plan_item(self.draft)))
    }

    fn add_pod(&self, survey: &Survey, key: &ObjectKey, pod: &Pod, totals: &mut Totals) {
        if !pod.is_live() {
            return;
        }
        let name = self.sizer.context.owners.workload(&key.namespace, pod).unwrap_or_else(|| pod.workload.clone());
        let workload = ObjectKey { namespace: key.namespace.clone(), name: name.into() };
        if let Some(claim) = self.sizer.claim(self.draft, self.running, survey, key, pod) {
            if let Claim::Own { plan, .. } = &claim
                && let Some(sized) = self.sizer.final_size(self.draft, self.running, survey, key, pod)
            {
                let mut outlook = self.outlook(&workload, pod, sized, Some(plan));
                let tally = totals.quotas.entry(key.namespace.to_string()).or_default();
                self.keep_within_quotas(key, pod, tally, &mut outlook);
                totals.table.add(&workload, 1, &outlook);
            }
            totals.forecast.add(key, claim, survey.now);
        }
        totals.with_pods.insert(workload);
    }

    fn add_template(&self, survey: &Survey, workload: &ObjectKey, table: &mut SizeTable) {
        let Some(template) = self.sizer.workloads().template(workload) else { return };
        let nameless = ObjectKey { namespace: workload.namespace.clone(), name: "".into() };
        if let Some(sized) = self.sizer.final_size(self.draft, self.running, survey, &nameless, &template) {
            table.add(workload, 0, &self.outlook(workload, &template, sized, None));
        }
    }

    /// Each pod is sized by itself, but the room that one takes in a quota is gone for the next.
    fn keep_within_quotas(&self, key: &ObjectKey, pod: &Pod, tally: &mut QuotaTally, outlook: &mut PodOutlook) {
        if !matches!(&self.draft.spec, Spec::Rightsizing(spec) if spec.resizes() && !spec.revert) {
            return;
        }
        let limits = self.sizer.workloads().namespace_limits(&key.namespace, pod);
        for (container, note) in tally.admit(pod, &limits, &mut outlook.after) {
            outlook.container_notes.entry(container).or_default().push(note);
        }
        outlook.load_after = load_at(pod, &outlook.after);
    }

    /// `plan` is the pod's next step. A template has none.
    fn outlook(&self, workload: &ObjectKey, pod: &Pod, sized: Sized, plan: Option<&Plan>) -> PodOutlook {
        let before = pod.sizes();
        let mut notes = sized.notes;
        let after = match plan {
            Some(Plan::Blocked(blocker)) => {
                notes.push(blocker.to_string());
                before.clone()
            }
            // The pod may differ from the policy's size by its tolerance.
            Some(Plan::Settled) if matches!(self.draft.spec, Spec::PodResources(_)) => before.clone(),
            _ => sized.wanted.applied_to(pod),
        };
        let load_before = load_at(pod, &before);
        let load_after = load_at(pod, &after);
        let advice = self.advice.get(workload).cloned();
        PodOutlook { before, after, load_before, load_after, notes, container_notes: sized.container_notes, advice }
    }
}
