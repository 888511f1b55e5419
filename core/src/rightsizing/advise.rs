//! Makes a workload's advice: its recommenders' numbers, within the policy's bounds, and whether they fit its nodes.

use std::collections::BTreeMap;

use shipshape_crds::{
    Quantity,
    pod_resources::{Amounts, ResourceName},
    rightsizing::{Mode, RightsizingSpec},
};

use super::{
    Advice, Age, Autoscaling, Brief, ContainerAdvice, Fit, History, Reserved, Terms, Workload,
    axis::{Move, ONE_CPU, Pair, round_up, round_up_to_cpus},
    column::Constraint,
    fit::{decisive_nodes, new_pod_room},
    forecast::{Forecast, Forecaster, OverQuota},
};
use crate::{
    pods::{Load, Nodes, Qos},
    usage::{self, Profile},
};

/// A start is measured over whole samples, which hide its peaks, and may be slower on another node.
const STARTUP_HEADROOM_PERCENT: u64 = 25;

/// Returns the advice for the workload whose `Kind/name` is `name`. `history` looks up a container by its name.
pub fn advise(name: &str, workload: &Workload, history: impl Fn(&str) -> Option<History>, nodes: &Nodes) -> Advice {
    let advise_one =
        |container: &Reserved| Some(advise_container(name, workload, container, &history(&container.name)?));
    let mut advice = Advice {
        containers: workload.containers.iter().filter_map(advise_one).collect(),
        brief: workload.brief.clone(),
        node_capacity: workload.node_capacity,
        harmed_elsewhere: workload.harmed_elsewhere.clone(),
        ..Advice::default()
    };
    if let Some(remark) = advice.harm_under_own_policy().map(ToString::to_string) {
        for container in &mut advice.containers {
            container.remarks.push(remark.clone());
        }
    }
    let on_min_replicas = remarks_on_min_replicas(workload, &advice, &history);
    if let Some(container) = advice.containers.iter_mut().find(|advised| !is_sidecar(workload, advised)) {
        container.remarks.extend(on_min_replicas);
    }
    for profile in [Profile::Steady, Profile::Tracking] {
        keep_within_quotas(name, workload, &mut advice, profile);
    }

    let forecaster = Forecaster::new(name, workload, &advice);
    let steady = forecaster.end_state(Profile::Steady);
    let tracking = forecaster.end_state(Profile::Tracking);
    let forecasts = forecaster.forecasts(&steady, &tracking);
    let steady_load = steady.draft.load(|step| step.to);
    let tracking_load = tracking.draft.load(|step| step.to);
    let template_load = steady.draft.load(|step| step.from);
    // A new pod gets its raises at once, and may have to wait for its cuts.
    let new_pod_load = steady.draft.load(with_raise_only);
    let sizes_new_pods = workload.brief.as_ref().is_some_and(|brief| brief.mode != Mode::Recommend);
    if sizes_new_pods {
        let limits = workload.limits.with_room_up_to(|room| forecaster.share_in_rollout(room));
        let quota_shares = forecaster.shares_in_place();
        advice.limits = limits;
        advice.quota_shares = quota_shares;
        advice.new_pod_room = new_pod_room(name, workload, template_load, new_pod_load, nodes);
    }

    for (container, forecast) in workload.containers.iter().zip(forecasts) {
        if let Some(advised) = of_container_mut(&mut advice, container) {
            advised.remarks.extend(remarks_on_autoscalers(workload, container, &forecast));
            advised.forecast = Some(Box::new(forecast));
        }
    }
    advice.is_worth_adjusting =
        advice.containers.iter().any(gains_by_adjusting) && workload.autoscalers.iter().all(Autoscaling::is_adjustable);
    let larger_new_pod = (sizes_new_pods && !new_pod_load.fits_in(template_load)).then_some(new_pod_load);
    let some_pod_grows =
        any_pod_grows(workload, steady_load) || any_pod_grows(workload, tracking_load) || larger_new_pod.is_some();
    advice.depends_on_nodes = !advice.containers.is_empty() && (nodes.is_empty() || some_pod_grows);
    advice.steady_fit = Fit::of(name, workload, steady_load, nodes);
    advice.tracking_fit = Fit::of(name, workload, tracking_load, nodes);
    if advice.depends_on_nodes && advice.steady_fit == Fit::Fits && advice.tracking_fit == Fit::Fits {
        advice.decisive_nodes = decisive_nodes(name, workload, larger_new_pod, nodes);
    }
    advice
}

fn of_container_mut<'a>(advice: &'a mut Advice, container: &Reserved) -> Option<&'a mut ContainerAdvice> {
    advice.containers.iter_mut().find(|advised| advised.name == container.name)
}

fn is_sidecar(workload: &Workload, advised: &ContainerAdvice) -> bool {
    let mut sidecars = workload.containers.iter().filter(|container| container.is_sidecar || container.is_injected);
    sidecars.any(|sidecar| sidecar.name == advised.name)
}

fn gains_by_adjusting(advised: &ContainerAdvice) -> bool {
    let would_change = advised.forecast.as_ref().is_some_and(|forecast| forecast.saving_with_autoscaler_change != 0.0);
    would_change && advised.age == Age::Current && advised.has_history_to_lower(ResourceName::Cpu)
}

/// A container that is throttled has used less than its load needed, so its peak says nothing.
fn remarks_on_min_replicas(
    workload: &Workload,
    advice: &Advice,
    history: impl Fn(&str) -> Option<History>,
) -> Vec<String> {
    if workload.autoscalers.is_empty() {
        return vec![];
    }
    let peak_of = |name: &str| {
        let advised = advice.of_container(name)?;
        let is_known = advised.is_confident && advised.has_history_to_lower(ResourceName::Cpu) && !advised.is_throttled;
        history(name)?.peak_total_millicores.filter(|_| is_known)
    };
    let peaks: Vec<_> =
        workload.containers.iter().map(|container| (container.name.as_str(), peak_of(&container.name))).collect();
    workload.autoscalers.iter().filter_map(|autoscaler| autoscaler.remark_on_min_replicas(&peaks)).collect()
}

fn with_raise_only(step: &Move) -> Pair {
    if step.to.request > step.from.request { step.to } else { step.from }
}

fn keep_within_quotas(name: &str, workload: &Workload, advice: &mut Advice, profile: Profile) {
    let is_in_force = profile == advice.profile();
    let over_quota = Forecaster::new(name, workload, advice).over_quota(profile);
    for OverQuota { index, resource, allowed, constraint } in over_quota {
        let Some(advised) = of_container_mut(advice, &workload.containers[index]) else { continue };
        if advised.cut_to_quota(profile, resource, allowed) && is_in_force {
            advised.bounds.insert(resource, constraint.to_string());
        }
    }
}

fn any_pod_grows(workload: &Workload, after: Load) -> bool {
    let mut current_loads = workload.placed.values().chain([&workload.load]);
    current_loads.any(|current| after.exceeds(*current).is_some())
}

fn advise_container(name: &str, workload: &Workload, container: &Reserved, history: &History) -> ContainerAdvice {
    let terms = &container.terms;
    let age = history.age_for(name);
    let has_history_of = |seconds| age != Age::OverADay && history.seconds_for(name) >= seconds;
    let default_min_history = RightsizingSpec::DEFAULT_MIN_HISTORY.as_secs();
    let min_history = workload.brief.as_ref().map_or(default_min_history, |brief| brief.min_history_seconds);
    let profile_in_force = Brief::profile(workload.brief.as_ref());

    // A limit reserves nothing, so it always follows the steady profile, which remembers a kill for longer.
    let max_memory = terms.most.amount(ResourceName::Memory).unwrap_or(u64::MAX);
    let memory_limit = history.steady.kill_floor_bytes.map(|floor| Quantity::from_bytes(floor.min(max_memory)));

    let with_headroom = |need: u64| need.saturating_mul(100 + STARTUP_HEADROOM_PERCENT).div_ceil(100);
    let has_cpu_history_of = |seconds| !history.has_only_zero_cpu && history.cpu_seconds_for(name) >= seconds;
    let bounds = Bounds { workload, container };
    let mut remarks = Vec::from_iter(remark_on_rollback(container));
    remarks.extend(remark_on_heap(container, history));

    ContainerAdvice {
        name: container.name.clone(),
        steady: bounds.requests(&history.steady),
        tracking: bounds.requests(&history.tracking),
        raise_levels: history.raise_levels,
        startup_cpu: history.startup_millicores.map(with_headroom).map(Quantity::from_millicores),
        memory_limit,
        worst_day: history.steady.memory_bytes.map(Quantity::from_bytes),
        is_confident: has_history_of(default_min_history) && has_cpu_history_of(default_min_history),
        may_lower: has_history_of(min_history),
        lacks_cpu_history: !has_cpu_history_of(min_history),
        has_only_zero_cpu: history.has_only_zero_cpu,
        is_throttled: container.is_throttled,
        age,
        bounds: bounds.describe(history.advice(profile_in_force)),
        held: terms.held.clone(),
        proven: container.proven.clone(),
        awaits_autoscaler: container.awaits_autoscaler,
        least_cpu_limit: container.least_cpu_limit,
        remarks,
        ..ContainerAdvice::default()
    }
}

/// A change that would leave the request as it is goes unmentioned.
fn remarks_on_autoscalers(workload: &Workload, container: &Reserved, forecast: &Forecast) -> Vec<String> {
    if !container.awaits_autoscaler {
        return vec![];
    }
    let written = container.original.as_ref().unwrap_or(&container.resources).requests.amount(ResourceName::Cpu);
    let patched = forecast.patch.requests.amount(ResourceName::Cpu);
    let would_change = forecast.saving_with_autoscaler_change != 0.0 || (patched.is_some() && patched != written);
    let changes = workload.autoscalers.iter().filter_map(|autoscaler| autoscaler.change_for(&container.name));
    changes.filter(|change| would_change || change.is_overdue).map(|change| change.remark()).collect()
}

fn remark_on_rollback(container: &Reserved) -> Option<String> {
    let remark = "a lower size was rolled back, so it stays at or above its last good size for now";
    container.is_rolled_back().then(|| remark.into())
}

/// Says what the container's limit could lose if its heap were only as large as all that it has used.
fn remark_on_heap(container: &Reserved, history: &History) -> Option<String> {
    let memory = ResourceName::Memory;
    let heap = container.heap.as_ref()?;
    let limit = container.original.as_ref().unwrap_or(&container.resources).limits.amount(memory)?;
    let worst_day = history.steady.memory_bytes?;
    let kept = round_up(memory, heap.declared_limit()?).min(limit);
    let saved = kept.checked_sub(round_up(memory, heap.limit_if_declared(worst_day)?)).filter(|saved| *saved > 0)?;
    Some(format!(
        "memory: its heap of {} keeps its limit at {} or more; a smaller heap of {} would hold its worst day, and save {} \
         of each pod's limit",
        memory.quantity(heap.declared_bytes()?),
        memory.quantity(kept),
        memory.quantity(worst_day),
        memory.quantity(saved),
    ))
}

/// All that bounds the advice for one container by itself.
struct Bounds<'a> {
    workload: &'a Workload,
    container: &'a Reserved,
}

impl Bounds<'_> {
    fn requests(&self, advice: &usage::Advice) -> Amounts {
        Amounts::from_fn(|resource| self.request(advice, resource).map(|request| request.amount))
    }

    fn describe(&self, advice: &usage::Advice) -> BTreeMap<ResourceName, String> {
        let mut notes = BTreeMap::new();
        for resource in ResourceName::ALL {
            if let Some(note) = self.request(advice, resource).and_then(|request| request.describe(resource)) {
                notes.insert(resource, note);
            }
        }
        notes
    }

    /// Each bound overrides those before it.
    fn request(&self, advice: &usage::Advice, resource: ResourceName) -> Option<BoundedRequest> {
        let terms = &self.container.terms;
        let mut request = BoundedRequest::of(advice, resource, terms)?;
        let advised = request.amount;
        if resource == ResourceName::Cpu && self.has_whole_cpus() {
            let most = terms.most.amount(resource).unwrap_or(u64::MAX);
            let whole = round_up_to_cpus(advised).min(most - most % ONE_CPU).max(ONE_CPU);
            request = request.moved_to(whole, Bound::WholeCpus { advised });
        }

        let last_good = self.container.last_good.requests.amount(resource).unwrap_or(0);
        let at_least_good = request.amount.max(last_good);
        request = request.moved_to(at_least_good, Bound::LastGood { advised });

        let span = self.workload.limits.of_container(resource);
        let within_range = at_least_good.max(span.min.unwrap_or(0)).min(span.max.unwrap_or(u64::MAX));
        Some(request.moved_to(within_range, Bound::LimitRange))
    }

    fn has_whole_cpus(&self) -> bool {
        let original = self.container.original.as_ref().unwrap_or(&self.container.resources);
        self.workload.frame.class_to_keep(self.workload.qos) == Some(Qos::Guaranteed)
            && Pair::of(original, ResourceName::Cpu).request.is_multiple_of(ONE_CPU)
    }
}

/// A recommender's advice for one resource, within its bounds. Amounts are in millicores or bytes.
struct BoundedRequest {
    amount: u64,
    bound: Option<Bound>,
}

enum Bound {
    /// `maxAllowed` is below the floor that an OOM kill has set.
    MaxAllowedAfterKill,
    MaxAllowed {
        advised: u64,
    },
    MinAllowed {
        advised: u64,
    },
    KillFloor {
        floor: u64,
    },
    LastGood {
        advised: u64,
    },
    WholeCpus {
        advised: u64,
    },
    LimitRange,
}

impl BoundedRequest {
    fn of(advice: &usage::Advice, resource: ResourceName, terms: &Terms) -> Option<Self> {
        let advised = match resource {
            ResourceName::Cpu => advice.cpu_millicores?,
            ResourceName::Memory => advice.memory_bytes?,
        };
        let kill_floor = advice.kill_floor_bytes.filter(|_| resource == ResourceName::Memory);
        if let Some(max) = terms.most.amount(resource) {
            if kill_floor.is_some_and(|floor| floor > max) {
                return Some(Self { amount: max, bound: Some(Bound::MaxAllowedAfterKill) });
            }
            if advised > max {
                return Some(Self { amount: max, bound: Some(Bound::MaxAllowed { advised }) });
            }
        }
        if let Some(min) = terms.least.amount(resource)
            && advised < min
        {
            return Some(Self { amount: min, bound: Some(Bound::MinAllowed { advised }) });
        }
        Some(Self { amount: advised, bound: kill_floor.map(|floor| Bound::KillFloor { floor }) })
    }

    fn moved_to(self, amount: u64, bound: Bound) -> Self {
        if amount == self.amount { self } else { Self { amount, bound: Some(bound) } }
    }

    fn describe(self, resource: ResourceName) -> Option<String> {
        let note = match self.bound? {
            Bound::MaxAllowedAfterKill => {
                let cap = resource.quantity(self.amount);
                format!("it was OOM-killed, and maxAllowed caps it at {cap}: the cap is the cause of any further kill")
            }
            Bound::MaxAllowed { advised } => format!("maxAllowed caps it, from {}", resource.quantity(advised)),
            Bound::MinAllowed { advised } => format!("minAllowed raises it, from {}", resource.quantity(advised)),
            Bound::KillFloor { floor } => format!("an OOM kill keeps it at {} or more", resource.quantity(floor)),
            Bound::LastGood { advised } => format!("a rollback raises it, from {}", resource.quantity(advised)),
            Bound::WholeCpus { advised } => {
                format!("it keeps whole CPUs, which may be pinned to it, in place of {}", resource.quantity(advised))
            }
            Bound::LimitRange => Constraint::LimitRange.to_string(),
        };
        Some(note)
    }
}
