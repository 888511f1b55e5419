//! The resources that a pod has, and the plan that gives it the size that a policy wants.
//!
//! 1. `view` reads the API server's JSON, and `facts` reduces a pod to the [`Pod`] that the agent keeps.
//! 2. `size` turns a policy into a [`Wanted`] size, and compares that with the pod to give a list of [`Change`]s.
//! 3. `plan` chooses the next [`Step`]: a resize in place, a restart, an eviction or a replacement.
//! 4. [`quota`] and `nodes` say whether a new pod would be admitted and scheduled, and [`manifest`] builds it.
//! 5. `harm` says whether the pod has suffered since, which stops a rollout. [`crate::trial`] judges a lowered pod.

mod blocker;
mod by_container;
mod ceiling;
mod change;
mod container;
mod facts;
mod harm;
mod heap;
mod label_set;
mod load;
mod lowered;
pub mod manifest;
mod network;
mod node;
mod nodes;
mod occupancy;
mod plan;
mod qos;
pub mod quota;
mod raised;
mod resized;
mod selection;
mod size;
mod sizes;
mod throttling;
mod view;

pub use blocker::{Blocker, Safeguard};
pub use by_container::ByContainer;
pub use change::{Change, ChangeRecord};
pub use container::{Container, OomKill, Role};
pub use facts::{Pod, Refusal, Resize};
pub use heap::Heap;
pub use label_set::LabelSet;
pub use load::Load;
pub use lowered::{Lowered, Stage};
pub use node::Node;
pub use nodes::{NodeFacts, Nodes};
pub use occupancy::Occupancy;
pub use plan::{
    Manner, Method, NO_OTHER_NODE, Plan, Purpose, Rollback, Siblings, Step, Surroundings, TrialWait, Wait, plan,
    plan_give_back, plan_move, plan_towards,
};
pub use qos::Qos;
pub use raised::Raised;
pub use resized::{Resized, Vitals};
pub use selection::selects;
pub use size::Wanted;
pub use sizes::Sizes;
pub use throttling::Throttling;
pub use view::{ResourceGroup, Taint};
