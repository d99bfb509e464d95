//! Restores the objects that a failed `join` has written.

use serde_json::Value;

use crate::runtime::client::{ApiRequest, Client, Error, ignore_not_found};

/// A status write of a controller can conflict with a restore.
const MAX_RESTORE_ATTEMPTS: usize = 5;

/// The state of each object before its first write, in the order of the writes.
#[derive(Default)]
pub(crate) struct UndoLog(Vec<UndoEntry>);

struct UndoEntry {
    client: Client,
    path: String,
    /// `None` if the object did not exist.
    previous: Option<Value>,
}

impl UndoLog {
    /// Reads the object at `path`. Call it before writing that object.
    pub(crate) async fn record_object(&mut self, client: &Client, path: &str) -> Result<(), Error> {
        self.0.push(UndoEntry {
            client: client.clone(),
            path: path.to_owned(),
            previous: client.get_object(path).await?,
        });
        Ok(())
    }

    /// Drops the last entry, whose write the server rejected. Any change of that object is another
    /// client's.
    pub(crate) fn discard_last_entry(&mut self) {
        self.0.pop();
    }

    /// Returns a message for each object that could not be restored.
    pub(crate) async fn restore_objects(self) -> Vec<String> {
        let mut failures = Vec::new();
        for entry in self.0.iter().rev() {
            if let Err(error) = ignore_not_found(entry.restore_object().await) {
                failures.push(format!(
                    "{} at {}: {error}",
                    entry.path,
                    entry.client.address()
                ));
            }
        }
        failures
    }
}

impl UndoEntry {
    async fn restore_object(&self) -> Result<(), Error> {
        let Some(previous) = &self.previous else {
            let deletion = ApiRequest::delete(&self.path, None);
            return self.client.send_request(deletion).await.map(drop);
        };
        for attempt in 1.. {
            // A custom resource has no unconditional update.
            let current: Value = self
                .client
                .request_json(ApiRequest::get(&self.path))
                .await?;
            let mut restored = previous.clone();
            restored["metadata"]["resourceVersion"] =
                current["metadata"]["resourceVersion"].clone();
            match (self
                .client
                .send_request(ApiRequest::replace(&self.path, &restored)))
            .await
            {
                Err(error) if error.is_conflict() && attempt < MAX_RESTORE_ATTEMPTS => {}
                result => return result.map(drop),
            }
        }
        Ok(())
    }
}
