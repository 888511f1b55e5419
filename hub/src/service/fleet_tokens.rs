//! Join tokens with which several clusters enrol themselves.

#[cfg(test)]
mod tests;

use shipshape_crds::names;
use shipshape_proto::{Timestamp, v1};

use super::{
    Page, Service, Subject,
    audit::AGENT,
    clusters::{describe_labels, join_token_lifetime},
};
use crate::{
    access::Caller,
    db::{
        self,
        enrolment::Identity,
        fleet_tokens::{ExistingCluster, FleetToken, FleetTokenState, NewFleetToken},
    },
    error::CallResult,
    refusal::Refusal,
};

const MAX_CLUSTERS: u32 = 100_000;

fn subject(name: &str) -> Subject<'_> {
    Subject { kind: "JoinToken", name, ..Subject::default() }
}

impl Service {
    /// Returns when the token expires. The name of a token that can no longer be used may be taken again.
    pub async fn create_fleet_token(
        &self,
        request: &v1::CreateJoinTokenRequest,
        hash: &[u8],
        caller: &Caller,
    ) -> CallResult<Timestamp> {
        let v1::CreateJoinTokenRequest { name, max_clusters, lifetime_seconds, labels } = request;
        if !(1..=MAX_CLUSTERS).contains(max_clusters) {
            return Err(Refusal::invalid_argument(format!("max_clusters must be from 1 to {MAX_CLUSTERS}")).into());
        }
        caller.check_labels(name, labels)?;
        let token = NewFleetToken {
            name,
            hash,
            labels,
            scope: &caller.scope,
            max_clusters: *max_clusters as i32,
            lifetime: join_token_lifetime(*lifetime_seconds),
        };
        let mut tx = self.pool.begin().await?;
        let Some(expires_at) = db::fleet_tokens::insert(&mut *tx, token).await? else {
            let message = format!("there is a join token {name}; revoke it, or choose another name");
            return Err(Refusal::already_exists(message).into());
        };
        let expires_at = Timestamp::from_micros(expires_at);
        let detail =
            format!("for {max_clusters} clusters, until {:.0}: {}", expires_at.to_jiff(), describe_labels(labels));
        subject(name).note(&mut *tx, &caller.name, "join-token create", &detail).await?;
        tx.commit().await?;
        Ok(expires_at)
    }

    pub async fn revoke_fleet_token(&self, name: &str, caller: &Caller) -> CallResult<()> {
        let mut tx = self.pool.begin().await?;
        let Some(scope) = db::fleet_tokens::revoke(&mut *tx, name).await? else {
            let message = format!("there is no join token {name}; `shipshape get join-tokens` lists them");
            return Err(Refusal::not_found(message).into());
        };
        caller.check_reach(&format!("join token {name}"), &scope)?;
        subject(name).note(&mut *tx, &caller.name, "join-token revoke", "").await?;
        Ok(tx.commit().await?)
    }

    /// Lists the tokens whose scope lies within the caller's.
    pub async fn fleet_tokens(&self, page: &Page, caller: &Caller) -> CallResult<v1::ListJoinTokensResponse> {
        page.only_by(&["name"])?;
        let after_name = page.after::<String>()?;
        let tokens =
            db::fleet_tokens::list(&self.pool, page.name.as_deref(), after_name.as_deref(), page.fetch()).await?;
        let (mut tokens, next_page_token) = page.cut(tokens, |token| token.name.clone());
        tokens.retain(|token| db::selector(&token.scope).is_ok_and(|scope| scope.is_within(&caller.scope)));
        Ok(v1::ListJoinTokensResponse { items: tokens.into_iter().map(token_message).collect(), next_page_token })
    }

    /// Registers a new cluster, and returns its name. An empty `name` asks the hub to choose one. Returns `None` if
    /// `hash` is not a fleet token's.
    ///
    /// Many hold such a token, so it never takes over a name or a cluster that the hub already has.
    pub async fn enrol_in_fleet(
        &self,
        hash: &[u8],
        name: &str,
        uid: &str,
        key_hash: &[u8],
    ) -> CallResult<Option<String>> {
        // Anyone can call this, so the fleet is locked only for a token that is good.
        let Some(token) = db::fleet_tokens::lock(&self.pool, hash).await? else { return Ok(None) };
        check_valid(&token)?;
        let name = if name.is_empty() { generated_name(&token.name, uid) } else { name.to_owned() };
        names::check_cluster_name(&name)
            .map_err(|error| Refusal::invalid_argument(format!("--cluster-name: {error}")))?;

        let identity = Identity { uid, key_hash };
        let mut change = self.begin_change().await?;
        let Some(token) = db::fleet_tokens::lock(&mut *change.tx, hash).await? else { return Ok(None) };
        let existing = db::fleet_tokens::existing_cluster(&mut *change.tx, &name, identity).await?;
        let was_removed = db::fleet_tokens::is_removed_uid(&mut *change.tx, uid).await?;
        check_valid(&token)?;
        // An agent whose answer was lost asks again, and gets the same answer even if it spent the token.
        if let Some(existing) = &existing
            && existing.has_same_uid_and_key
        {
            return Ok(Some(existing.name.clone()));
        }
        check_not_spent(&token)?;
        if let Some(existing) = &existing {
            return Err(already_registered(existing, &name).into());
        }
        if was_removed {
            let message = "this cluster was removed; to bring it back, use a token from `shipshape cluster add`";
            return Err(Refusal::permission_denied(message).into());
        }
        let labels = change.with_declared_labels(&name, &token.labels).await?;
        if !db::selector(&token.scope)?.selects(&name, &labels) {
            let message = format!("join token {} is only for {}", token.name, token.scope);
            return Err(Refusal::permission_denied(message).into());
        }

        let cluster_id = change.set_labels(&name, &labels).await?;
        db::fleet_tokens::spend(&mut *change.tx, hash, cluster_id, identity).await?;
        let detail = format!("kube-system is {uid}, with join token {}: {}", token.name, describe_labels(&labels));
        Subject::cluster(&name).note(&mut *change.tx, AGENT, "cluster enrol", &detail).await?;
        change.commit().await?;
        Ok(Some(name))
    }
}

/// Refuses a token that has been revoked or has expired.
fn check_valid(token: &FleetToken) -> Result<(), Refusal> {
    match token.state {
        FleetTokenState::Revoked => Err(unusable(token, "has been revoked")),
        FleetTokenState::Expired => Err(unusable(token, "has expired")),
        FleetTokenState::Active | FleetTokenState::Spent => Ok(()),
    }
}

fn check_not_spent(token: &FleetToken) -> Result<(), Refusal> {
    if token.state == FleetTokenState::Spent {
        return Err(unusable(token, &format!("was for {} clusters, and they have enrolled", token.max_clusters)));
    }
    Ok(())
}

fn unusable(token: &FleetToken, cause: &str) -> Refusal {
    let name = &token.name;
    Refusal::permission_denied(format!("join token {name} {cause}; `shipshape join-token create` makes a new one"))
}

fn already_registered(existing: &ExistingCluster, name: &str) -> Refusal {
    if existing.has_same_uid {
        let other = &existing.name;
        return Refusal::permission_denied(format!(
            "this cluster has already enrolled as {other}; use a token from `shipshape cluster add {other} --rejoin`"
        ));
    }
    Refusal::permission_denied(format!(
        "the name {name} is taken; give the agent another --cluster-name, or run `shipshape cluster remove {name}`"
    ))
}

/// Names a cluster after its token and the start of its UID, such as `edge-0f3a9c1d`.
fn generated_name(token_name: &str, uid: &str) -> String {
    format!("{}-{}", slug(token_name, 50), slug(uid, 8))
}

/// The first `length` characters of `text`, in the characters that a cluster's name may have.
fn slug(text: &str, length: usize) -> String {
    let allowed =
        |character: char| if character.is_ascii_alphanumeric() { character.to_ascii_lowercase() } else { '-' };
    let slug: String = text.chars().take(length).map(allowed).collect();
    slug.trim_matches('-').to_owned()
}

fn token_message(token: FleetToken) -> v1::FleetJoinToken {
    v1::FleetJoinToken {
        name: token.name,
        state: token.state.as_str().into(),
        enrolled_clusters: token.enrolled as u32,
        max_clusters: token.max_clusters as u32,
        labels: token.labels.0,
        expires_at: Some(Timestamp::from_micros(token.expires_at_micros)),
    }
}
