//! Rotation of the CA. Each replica reads its CA folder, tells the others what it has through the database, and
//! follows what they have agreed on.

mod checks;
mod clients;

use std::{convert::Infallible, path::PathBuf, sync::Arc, time::Duration};

use shipshape_proto::v1::{CaStatus, RetireCaRequest, RotateCaRequest};
use shipshape_transport::error_chain;
use tokio::{sync::watch, time::Instant};
use uuid::Uuid;

pub use self::{checks::check_ca, clients::TellingClients};
use crate::{
    access::Caller,
    config::Config,
    credentials,
    error::{CallResult, Error},
    pki::Authority,
    refusal::Refusal,
    service::{CaPhase, CaReplica, CaStage, Service},
};

/// During a rotation, and after a failure.
const FOLLOW_EVERY: Duration = Duration::from_secs(1);
/// At other times a replica only looks for a new CA, and shows that it lives. It passes for gone after 20 s.
const LOOK_EVERY: Duration = Duration::from_secs(5);
/// After an outage of the database, every replica passes for gone until it has reported again. A new CA waits this long.
const REPLICAS_RETURN_WITHIN: Duration = Duration::from_secs(10);
const LEAVE_WITHIN: Duration = Duration::from_secs(2);

pub struct Rotation {
    service: Service,
    authority: Arc<Authority>,
    replica_id: Uuid,
    /// The host's name and the gRPC port.
    replica_name: String,
    /// The folder in which the hub keeps `admin.yaml`, if it does.
    admin_folder: Option<PathBuf>,
    /// Calls and the loop take turns, so that an older report never overwrites a newer one. The lock holds when the database
    /// last failed.
    turn: tokio::sync::Mutex<Option<Instant>>,
    /// Whether the last turn found no rotation under way, and nothing wrong.
    is_settled: watch::Sender<bool>,
}

impl Rotation {
    /// Brings `authority` to where the other replicas are. It fails if the folder lacks the CA to which the fleet has
    /// moved, since agents would refuse this replica.
    pub async fn start(
        config: &Config,
        service: &Service,
        authority: &Arc<Authority>,
        grpc_port: u16,
    ) -> Result<Arc<Self>, Error> {
        let host = nix::unistd::gethostname().unwrap_or_default();
        let rotation = Self {
            service: service.clone(),
            authority: authority.clone(),
            replica_id: Uuid::new_v4(),
            replica_name: format!("{}:{grpc_port}", host.to_string_lossy()),
            admin_folder: config.admin_token_hash.is_none().then(|| config.data_dir.clone()),
            turn: tokio::sync::Mutex::default(),
            is_settled: watch::Sender::new(false),
        };
        if let Some(trouble) = &authority.trust().trouble {
            tracing::error!(trouble, "the CA folder needs mending");
        }
        let joined = service.join_ca_replicas(&rotation.report()).await?;
        rotation.enter(&joined);
        if authority.trust().is_left_behind && authority.folder.abandons(&joined.active_fingerprint)? {
            tracing::warn!(number = joined.active, "giving up a CA, as the CA folder asks");
            service.abandon_ca(&joined.active_fingerprint, &rotation.report()).await?;
        }
        let stage = service.agree_on_ca(&rotation.report()).await?;
        rotation.enter(&stage);
        if authority.trust().is_left_behind {
            rotation.leave().await;
            return Err(authority.folder.lacks(stage.active as usize, &stage.active_fingerprint));
        }
        if service.replace_ca(&authority.trust().cas()[0].fingerprint).await? {
            tracing::warn!(
                "this database was last used with another CA, whose agents will refuse this hub; see --ca-dir"
            );
        }
        Ok(Arc::new(rotation))
    }

    pub async fn run(&self) -> Infallible {
        let mut last_error = None;
        let mut is_settled = self.is_settled.subscribe();
        loop {
            pause(&mut is_settled).await;
            let error = match self.follow().await {
                Ok(()) => self.update_admin_file().err().map(|error| error_chain(&error)),
                Err(error) => Some(error.to_string()),
            };
            if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                tracing::warn!(error, "cannot follow the CA; trying again");
            }
            last_error = error;
        }
    }

    /// Spares the others the wait for this replica to fall silent.
    pub async fn leave(&self) {
        let _ = tokio::time::timeout(LEAVE_WITHIN, self.service.leave_ca_replicas(&self.replica_name)).await;
    }

    pub async fn status(&self) -> CallResult<CaStatus> {
        let trust = self.authority.trust();
        let progress = self.service.ca_progress(&trust).await?;
        Ok(progress.into_message(&trust, self.authority.folder.is_writable()))
    }

    /// Begins a rotation, unless one is under way.
    pub async fn rotate(&self, request: RotateCaRequest, caller: &Caller) -> CallResult<CaStatus> {
        self.follow().await?;
        let progress = self.service.ca_progress(&self.authority.trust()).await?;
        if !request.fingerprint.is_empty() {
            self.note_supplied(&request, caller).await?;
        } else if progress.phase == CaPhase::Settled {
            if let Some(trouble) = progress.troubles.first() {
                return Err(Refusal::failed_precondition(format!("first mend the CA folder of {trouble}")).into());
            }
            self.generate(progress.stage.active as usize + 1, caller).await?;
        }
        self.follow_now().await
    }

    pub async fn retire(&self, request: RetireCaRequest, caller: &Caller) -> CallResult<CaStatus> {
        self.follow().await?;
        self.service.retire_ca(&self.authority.trust(), request.force, caller).await?;
        self.follow_now().await
    }

    /// The caller puts the files in the folder. No key crosses the network, and no token is enough to choose one.
    async fn note_supplied(&self, request: &RotateCaRequest, caller: &Caller) -> CallResult<()> {
        let mut fingerprint = [0; 32];
        hex::decode_to_slice(&request.fingerprint, &mut fingerprint)
            .map_err(|_| Refusal::invalid_argument("fingerprint must be a SHA-256, as 64 hexadecimal digits"))?;
        self.service.announce_ca(&fingerprint, caller).await
    }

    async fn generate(&self, number: usize, caller: &Caller) -> CallResult<()> {
        let folder = self.authority.folder.clone();
        if !folder.is_writable() {
            let message =
                "the hub cannot write to its CA folder; `shipshape ca rotate --dir DIR` makes the files to add to it";
            return Err(Refusal::failed_precondition(message).into());
        }
        self.service.note_ca_rotation(number, "made by the hub", caller).await?;
        let added = tokio::task::spawn_blocking(move || folder.add(number, None)).await;
        let added = added.map_err(|error| Refusal::internal(error.to_string()))?;
        added.map_err(|error| Refusal::failed_precondition(error_chain(&error)))?;
        Ok(())
    }

    /// Lets a change take effect on this replica before the call returns.
    async fn follow_now(&self) -> CallResult<CaStatus> {
        self.follow().await?;
        // The loop tries again, and logs a failure.
        let _ = self.update_admin_file();
        self.status().await
    }

    async fn follow(&self) -> sqlx::Result<()> {
        let mut failed_at = self.turn.lock().await;
        let may_offer_new_ca = failed_at.is_none_or(|at| at.elapsed() > REPLICAS_RETURN_WITHIN);
        let stage = self.take_turn(may_offer_new_ca).await.inspect_err(|_| *failed_at = Some(Instant::now()));
        let trust = self.authority.trust();
        let has_one_ca = trust.cas().len() == trust.oldest_trusted().number;
        let is_sound = trust.trouble.is_none() && !trust.is_left_behind;
        self.is_settled.send_replace(has_one_ca && is_sound && stage.as_ref().is_ok_and(|stage| !stage.is_rotating));
        stage.map(drop)
    }

    async fn take_turn(&self, may_offer_new_ca: bool) -> sqlx::Result<CaStage> {
        self.reload().await;
        let mut before = self.report();
        if !may_offer_new_ca {
            before.holds.truncate(before.active as usize);
        }
        let stage = self.service.agree_on_ca(&before).await?;
        self.enter(&stage);
        let after = self.report();
        if after.active > before.active {
            tracing::info!(number = after.active, "signing with a new CA");
            self.service.outdate_join_tokens().await?;
        }
        if after.oldest_trusted > before.oldest_trusted {
            tracing::info!(number = after.oldest_trusted - 1, "retired a CA");
            // This marks it in the folder.
            self.reload().await;
        }
        if (after.active, after.oldest_trusted) != (before.active, before.oldest_trusted) {
            self.service.agree_on_ca(&after).await?;
        }
        Ok(stage)
    }

    async fn reload(&self) {
        let authority = self.authority.clone();
        let _ = tokio::task::spawn_blocking(move || authority.reload()).await;
    }

    fn report(&self) -> CaReplica {
        let trust = self.authority.trust();
        CaReplica {
            id: self.replica_id,
            name: self.replica_name.clone(),
            holds: trust.cas().iter().map(|ca| ca.fingerprint.to_vec()).collect(),
            active: trust.active().number as i32,
            oldest_trusted: trust.oldest_trusted().number as i32,
            trouble: trust.trouble.clone(),
        }
    }

    /// A stage that belongs to unrelated CAs says nothing about this replica's.
    fn enter(&self, stage: &CaStage) {
        if self.report().has_origin(stage) {
            self.authority.advance(stage.active as usize, &stage.active_fingerprint, stage.oldest_trusted as usize);
        }
    }

    fn update_admin_file(&self) -> Result<(), Error> {
        let trust = self.authority.trust();
        match &self.admin_folder {
            Some(folder) if trust.active().number > 1 => credentials::update_admin_ca(folder, &trust),
            _ => Ok(()),
        }
    }
}

/// The wait between two turns of the loop. A call that begins a rotation cuts the long one short.
async fn pause(is_settled: &mut watch::Receiver<bool>) {
    tokio::time::sleep(FOLLOW_EVERY).await;
    let _ = tokio::time::timeout(LOOK_EVERY - FOLLOW_EVERY, is_settled.wait_for(|is_settled| !is_settled)).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_settled_replica_rests_until_a_rotation_begins() {
        let (sender, mut is_settled) = watch::channel(true);
        let started = Instant::now();
        pause(&mut is_settled).await;
        assert_eq!(started.elapsed(), LOOK_EVERY);

        let begin_rotation = async {
            tokio::time::sleep(2 * FOLLOW_EVERY).await;
            sender.send_replace(false);
        };
        tokio::join!(pause(&mut is_settled), begin_rotation);
        assert_eq!(started.elapsed(), LOOK_EVERY + 2 * FOLLOW_EVERY);

        pause(&mut is_settled).await;
        assert_eq!(started.elapsed(), LOOK_EVERY + 3 * FOLLOW_EVERY);
    }
}
