//! The console's sessions, and the links that start one. Only their hashes are stored, and each acts as its token.

mod logins;
mod people;
#[cfg(test)]
mod sign_on_tests;
#[cfg(test)]
mod tests;

use std::time::Duration;

use shipshape_transport::sha256;

pub use self::logins::{LOGIN_LASTS, Terminal};
use super::Service;
use crate::{
    access::{Caller, Credential},
    db::{
        self,
        sign_ins::{NewSignIn, SentForm},
    },
    error::CallResult,
    identity::SignOn,
    refusal::Refusal,
    secrets::random_secret,
};

const LINK_LASTS: Duration = Duration::from_secs(3600);
/// An action makes up to three calls of 60 s. If it has no outcome by then, its replica has stopped.
const FORM_ABANDONED_AFTER: Duration = Duration::from_secs(3 * 60);
const POLL_FORM_EVERY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
pub enum SignIn {
    /// A link works once, to start a session.
    Link,
    Session,
}

fn new_secret() -> String {
    hex::encode(random_secret())
}

impl Service {
    pub fn sign_on(&self) -> &SignOn {
        &self.sign_on
    }

    /// Tells this hub's cookies from another's. All replicas have the same, and it never changes.
    pub fn console_id(&self) -> &str {
        &self.console_id
    }

    /// Makes the code of a link that acts as the caller's token or session, and so ends when that does.
    pub async fn open_link(&self, caller: &Caller) -> CallResult<String> {
        if let Credential::IdentityToken { .. } = caller.credential {
            let message = "an identity token cannot sign in to the console; use `shipshape login`, or a static token";
            return Err(Refusal::failed_precondition(message).into());
        }
        Ok(self.open_sign_in(&caller.token_hash, SignIn::Link).await?)
    }

    /// Makes a link or a session for a token, and returns its secret.
    pub async fn open_sign_in(&self, token_hash: &[u8], kind: SignIn) -> sqlx::Result<String> {
        let secret = new_secret();
        self.store_sign_in(&secret, token_hash, kind).await?;
        Ok(secret)
    }

    async fn store_sign_in(&self, secret: &str, token_hash: &[u8], kind: SignIn) -> sqlx::Result<()> {
        let hash = sha256(secret.as_bytes());
        let is_link = kind == SignIn::Link;
        let lifetime = if is_link { LINK_LASTS } else { self.sign_on.session_lifetime };
        db::sign_ins::insert(&self.pool, NewSignIn { hash: &hash, token_hash, is_link, lifetime }).await
    }

    /// The hash of the token that a session acts as.
    pub async fn session_token(&self, secret: &str) -> sqlx::Result<Option<[u8; 32]>> {
        db::sign_ins::session_token(&self.pool, &sha256(secret.as_bytes())).await
    }

    /// Ends a link or a session. Returns the hash of its token, unless it had already ended.
    pub async fn close_sign_in(&self, secret: &str, kind: SignIn) -> sqlx::Result<Option<[u8; 32]>> {
        let is_link = kind == SignIn::Link;
        db::sign_ins::delete(&self.pool, &sha256(secret.as_bytes()), is_link).await
    }

    /// Runs `act`, unless the session has sent this form before. Then it waits for that run, and returns its outcome.
    /// A run that fails is forgotten, so that the form can be sent again.
    pub async fn once_for_form<E: From<sqlx::Error>>(
        &self,
        session_secret: &str,
        form: &[u8],
        act: impl Future<Output = Result<Vec<u8>, E>>,
    ) -> Result<Vec<u8>, E> {
        let form = SentForm { session_hash: sha256(session_secret.as_bytes()), form_hash: sha256(form) };
        while !db::sign_ins::claim_form(&self.pool, form, FORM_ABANDONED_AFTER).await? {
            if let Some(outcome) = db::sign_ins::form_outcome(&self.pool, form).await? {
                return Ok(outcome);
            }
            tokio::time::sleep(POLL_FORM_EVERY).await;
        }
        let result = act.await;
        let noted = match &result {
            Ok(outcome) => db::sign_ins::store_form_outcome(&self.pool, form, outcome).await,
            Err(_) => db::sign_ins::delete_form(&self.pool, form).await,
        };
        // The action has been taken, so this error must not pass for its result.
        if let Err(error) = noted {
            tracing::warn!(%error, "cannot store what came of a console form");
        }
        result
    }
}
