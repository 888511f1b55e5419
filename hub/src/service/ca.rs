//! How the replicas agree on which CA signs, and on which CAs are retired.

mod laggards;
mod status;
#[cfg(test)]
mod tests;

pub use self::{
    laggards::LaggardKind,
    status::{CaPhase, CaProgress},
};
use super::{Service, Subject, audit::HUB};
pub use crate::db::ca::{Replica as CaReplica, Stage as CaStage};
use crate::{
    access::Caller,
    db::{self, PgConnection, ca::ClientCa},
    error::CallResult,
    pki::Trust,
    refusal::Refusal,
};

/// How many of those who would be cut off a refusal or an audit entry names.
const MOST_NAMED: usize = 10;

impl Service {
    /// Reports what a replica has, and returns the stage that the replicas have agreed on.
    pub async fn agree_on_ca(&self, own: &CaReplica) -> sqlx::Result<CaStage> {
        db::ca::report(&self.pool, own).await?;
        let stage = db::ca::stage(&self.pool).await?;
        let live = db::ca::live_replicas(&self.pool).await?;
        if next_stage(&stage, own, &live) == stage {
            return Ok(stage);
        }
        self.advance_ca_stage(own).await
    }

    /// Works as [`Self::agree_on_ca`] does, for a replica that starts. It always takes the lock, so a new CA either waits
    /// for this replica, or is already active in the stage that this returns.
    pub async fn join_ca_replicas(&self, own: &CaReplica) -> sqlx::Result<CaStage> {
        // A process that was killed at the same address has left its row behind.
        db::ca::forget_replica(&self.pool, &own.name).await?;
        db::ca::report(&self.pool, own).await?;
        self.advance_ca_stage(own).await
    }

    pub async fn leave_ca_replicas(&self, name: &str) -> sqlx::Result<()> {
        db::ca::forget_replica(&self.pool, name).await
    }

    async fn advance_ca_stage(&self, own: &CaReplica) -> sqlx::Result<CaStage> {
        let mut tx = self.pool.begin().await?;
        let old = db::ca::lock_stage(&mut tx).await?;
        let new = next_stage(&old, own, &db::ca::live_replicas(&mut *tx).await?);
        enter_stage(&mut tx, &old, &new, HUB, "as a replica or its CA folder remembers").await?;
        tx.commit().await?;
        Ok(new)
    }

    /// A replica calls this when it has begun to sign with a new CA, since until then its join tokens pinned the old one.
    pub async fn outdate_join_tokens(&self) -> sqlx::Result<()> {
        db::ca::outdate_join_tokens(&self.pool).await
    }

    /// Notes the CA that a client says that it has stored.
    pub async fn note_client_ca(&self, name: &str, fingerprint: &[u8]) -> sqlx::Result<()> {
        db::ca::note_client(&self.pool, name, &ClientCa { fingerprint: fingerprint.into(), is_follower: true }).await
    }

    /// Notes the CA under which a client was served that does not say which it has.
    pub async fn note_served_ca(&self, name: &str, fingerprint: &[u8]) -> sqlx::Result<()> {
        db::ca::note_client(&self.pool, name, &ClientCa { fingerprint: fingerprint.into(), is_follower: false }).await
    }

    /// Notes the CA whose files the caller gives to the replicas, so that the rotation shows before any of them has it.
    /// Naming the active CA instead takes an announcement back.
    pub async fn announce_ca(&self, fingerprint: &[u8], caller: &Caller) -> CallResult<()> {
        let mut tx = self.pool.begin().await?;
        let old = db::ca::lock_stage(&mut tx).await?;
        let is_active = old.active_fingerprint == fingerprint;
        let is_moving = old.oldest_trusted < old.active;
        let supplied = format!("supplied as files, with the SHA-256 {}", hex::encode(fingerprint));
        let next = (old.active + 1).to_string();
        match &old.announced {
            Some(announced) if is_active => {
                db::ca::set_stage(&mut *tx, &CaStage { announced: None, is_rotating: is_moving, ..old.clone() })
                    .await?;
                let detail = format!("its SHA-256 was {}", hex::encode(announced));
                subject(&next).note(&mut *tx, &caller.name, "ca cancel", &detail).await?;
            }
            Some(announced) if announced == fingerprint => {}
            Some(announced) => {
                let message = format!(
                    "the hub already waits for CA {next} with the SHA-256 {}; `shipshape ca rotate --cancel` gives that up",
                    hex::encode(announced)
                );
                return Err(Refusal::failed_precondition(message).into());
            }
            None if is_active && !is_moving => {}
            // The files went straight into the hub's folder, and the hub was quicker than the call.
            None if is_active => {
                subject(&old.active.to_string()).note(&mut *tx, &caller.name, "ca rotate", &supplied).await?;
            }
            None if is_moving => {
                let message = "a rotation to another CA is under way; finish it first with `shipshape ca retire`";
                return Err(Refusal::failed_precondition(message).into());
            }
            None => {
                let new = CaStage { announced: Some(fingerprint.into()), is_rotating: true, ..old.clone() };
                db::ca::set_stage(&mut *tx, &new).await?;
                subject(&next).note(&mut *tx, &caller.name, "ca rotate", &supplied).await?;
            }
        }
        Ok(tx.commit().await?)
    }

    /// Gives up the active CA, if it is still the `abandoned` one, for the CA that `own` has in its place.
    pub async fn abandon_ca(&self, abandoned: &[u8], own: &CaReplica) -> sqlx::Result<()> {
        let mut tx = self.pool.begin().await?;
        let old = db::ca::lock_stage(&mut tx).await?;
        if old.active_fingerprint != abandoned {
            return Ok(());
        }
        let active = old.active.min(own.holds.len() as i32);
        let oldest_trusted = old.oldest_trusted.min(active);
        let new = CaStage {
            origin: old.origin,
            active,
            active_fingerprint: own.holds[active as usize - 1].clone(),
            oldest_trusted,
            is_rotating: oldest_trusted < active,
            announced: None,
        };
        db::ca::set_stage(&mut *tx, &new).await?;
        let detail = format!("its SHA-256 was {}; the CA folder asked for this", hex::encode(abandoned));
        subject(&old.active.to_string()).note(&mut *tx, HUB, "ca abandon", &detail).await?;
        tx.commit().await
    }

    /// Writes the audit entry for a new CA, which is about to be put in the folder.
    pub async fn note_ca_rotation(&self, number: usize, detail: &str, caller: &Caller) -> sqlx::Result<()> {
        subject(&number.to_string()).note(&self.pool, &caller.name, "ca rotate", detail).await
    }

    /// Retires every CA before the active one. With none to retire, it does nothing.
    pub async fn retire_ca(&self, trust: &Trust, force: bool, caller: &Caller) -> CallResult<()> {
        let progress = self.ca_progress(trust).await?;
        match progress.phase {
            CaPhase::Settled => return Ok(()),
            CaPhase::Waiting => {
                let message =
                    "the new CA is not in use yet, because not every hub replica has it; see `shipshape ca status`";
                return Err(Refusal::failed_precondition(message).into());
            }
            CaPhase::Moving => {}
        }
        let blockers = progress.laggards.iter().filter(|laggard| laggard.blocks_retirement);
        let blockers: Vec<String> =
            blockers.map(|laggard| format!("{} {}", laggard.kind.noun(), laggard.name)).collect();
        if !blockers.is_empty() && !force {
            return Err(Refusal::failed_precondition(format!(
                "these still depend on the old CA: {}; `shipshape ca status` says what each needs, and --force retires it anyway",
                name_some(&blockers)
            ))
            .into());
        }
        let detail =
            if blockers.is_empty() { String::new() } else { format!("forced, despite {}", name_some(&blockers)) };

        let mut tx = self.pool.begin().await?;
        let old = db::ca::lock_stage(&mut tx).await?;
        let oldest_trusted = progress.stage.active.clamp(old.oldest_trusted, old.active);
        let new = CaStage { oldest_trusted, is_rotating: oldest_trusted < old.active, ..old.clone() };
        enter_stage(&mut tx, &old, &new, &caller.name, &detail).await?;
        Ok(tx.commit().await?)
    }
}

fn subject(number: &str) -> Subject<'_> {
    Subject { kind: "CertificateAuthority", name: number, ..Subject::default() }
}

fn name_some(names: &[String]) -> String {
    match names.split_at_checked(MOST_NAMED) {
        Some((named, others)) if !others.is_empty() => format!("{} and {} more", named.join(", "), others.len()),
        _ => names.join(", "),
    }
}

/// Stores a stage, with all that follows from it. `retirer` and `retirement` are for the audit entry of a retirement.
async fn enter_stage(
    tx: &mut PgConnection,
    old: &CaStage,
    new: &CaStage,
    retirer: &str,
    retirement: &str,
) -> sqlx::Result<()> {
    db::ca::set_stage(&mut *tx, new).await?;
    if new.active > old.active {
        db::ca::outdate_join_tokens(&mut *tx).await?;
        let detail = format!("its SHA-256 is {}", hex::encode(&new.active_fingerprint));
        subject(&new.active.to_string()).note(&mut *tx, HUB, "ca activate", &detail).await?;
    }
    // Whoever has the old key could pass for the hub to an agent with such a token, and so obtain the token.
    if new.oldest_trusted > old.oldest_trusted && new.oldest_trusted == new.active {
        db::ca::expire_outdated_join_tokens(&mut *tx).await?;
    }
    for number in old.oldest_trusted..new.oldest_trusted {
        subject(&number.to_string()).note(&mut *tx, retirer, "ca retire", retirement).await?;
    }
    Ok(())
}

/// Decides the stage from the stored one and from what the replicas have. A CA becomes active once every live replica
/// has read it. The stage never goes back, and a database that has gone back is brought forward again.
fn next_stage(stored: &CaStage, own: &CaReplica, live: &[CaReplica]) -> CaStage {
    let Some(origin) = own.holds.first() else { return stored.clone() };
    let mut stage = stored.clone();
    if stored.origin != *origin {
        // The CA has been replaced without a rotation. That counts once no replica has the earlier one.
        if live.iter().any(|replica| replica.has_origin(stored)) {
            return stage;
        }
        stage = CaStage {
            origin: origin.clone(),
            active: 1,
            active_fingerprint: origin.clone(),
            oldest_trusted: 1,
            is_rotating: false,
            announced: None,
        };
    }
    if !own.has_active(&stage) {
        return stage;
    }
    let mut held_by_all = own.holds.len();
    let mut held_by_any = own.holds.len();
    for other in live.iter().filter(|replica| replica.id != own.id && replica.has_origin(&stage)) {
        let shared = own.holds.iter().zip(&other.holds).take_while(|(ours, theirs)| ours == theirs).count();
        held_by_all = held_by_all.min(shared);
        held_by_any = held_by_any.max(other.holds.len());
    }
    stage.active = stage.active.max(own.active).max(held_by_all as i32);
    stage.active_fingerprint.clone_from(&own.holds[stage.active as usize - 1]);
    stage.oldest_trusted = stage.oldest_trusted.max(own.oldest_trusted);
    if stage.active > stored.active {
        stage.announced = None;
    }
    stage.is_rotating = held_by_any as i32 > stage.oldest_trusted || stage.announced.is_some();
    stage
}

impl CaReplica {
    pub fn has_origin(&self, stage: &CaStage) -> bool {
        self.holds.first() == Some(&stage.origin)
    }

    /// The fingerprint of the CA that this replica has after the active one.
    fn next_ca(&self, stage: &CaStage) -> Option<&Vec<u8>> {
        self.holds.get(stage.active as usize).filter(|_| self.has_active(stage))
    }

    fn has_active(&self, stage: &CaStage) -> bool {
        self.holds.get(stage.active as usize - 1) == Some(&stage.active_fingerprint)
    }
}
