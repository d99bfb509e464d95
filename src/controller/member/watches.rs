//! A member's watches: one per kind, restricted by label to this hub's objects.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use foldhash::HashSet;
use futures::future::OptionFuture;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::MemberContext;
use super::status_hooks::HookInput;
use crate::api::condition::{Condition, ConditionStatus, WATCHING};
use crate::api::decode::salvage_object;
use crate::api::labels;
use crate::api::object::{GroupKind, ObjectKey};
use crate::propagation::interpreter::InterpreterRegistry;
use crate::propagation::sync::LiveObject;
use crate::runtime::client::{Client, Error, ListQuery, ServedResource, WatcherEvent};
use crate::runtime::watch_registry::{
    WatchCommand, WatchMessage, WatchRegistry, WatchRunner, WatchSender,
};

/// A fleet of up to this many members lists without a permit, and in larger pages.
const MAX_UNLIMITED_MEMBER_COUNT: usize = 40;
const LIMITED_PAGE_SIZE: usize = 100;

pub(crate) type MemberWatchMessage = WatchMessage<Arc<GroupKind>, MemberWatchEvent>;

pub(crate) enum MemberWatchEvent {
    /// A discovery result; `None` if the member does not serve the kind.
    Served(Option<ServedResource>),
    Changed(WatcherEvent<WatchedObject>),
}

pub(crate) struct WatchedObject {
    pub(crate) live: LiveObject,
    /// Set if the kind has a status hook. `live` then has no observed status yet,
    /// unless it is a finished Job.
    pub(crate) hook_input: Option<Box<HookInput>>,
}

impl WatchedObject {
    /// Runs no Lua hook. Fails only if `json` is not an object.
    pub(crate) fn from_json(
        json: &str,
        api_version: &str,
        kind: &str,
        context: &MemberContext,
    ) -> Result<Self, Error> {
        // Read for each object, because a new CRD changes the interpreters without restarting watches.
        let interpreters = context.interpreters.borrow().clone();
        let decode = |interpreters| {
            LiveObject::from_json_with_cache(
                json,
                api_version,
                kind,
                interpreters,
                &context.interners,
            )
        };
        let has_hook = interpreters.has_status_hook(api_version, kind);
        let builtin_rules;
        let result = if !has_hook {
            decode(Some(&interpreters))
        } else if kind == "Job" {
            // A finished Job can expire before its hook runs, and must not run again.
            builtin_rules = InterpreterRegistry::default();
            decode(Some(&builtin_rules)).map(|mut live| {
                live.observed_status.take_if(|status| !status.is_finished);
                live
            })
        } else {
            decode(None)
        };
        let live = result.or_else(|error| match salvage_object(json) {
            Ok(object) => Ok(LiveObject::new_undecodable(&object, api_version, kind)),
            Err(_) => Err(Error::Decode(error.column())),
        })?;
        Ok(Self {
            live,
            hook_input: has_hook.then(|| Box::new(HookInput::new(json, &context.hook_runner))),
        })
    }
}

/// The state of the cache of one kind.
#[derive(Clone, Debug)]
pub(crate) enum MemberWatchState {
    Starting,
    Synced(Arc<ServedResource>),
    NotServed,
    /// The last error, and when the API errors began. The cache is stale but retained.
    Retrying(Error, Instant),
    /// The watch is forbidden, or has failed for the failure threshold. The cache is invalidated.
    Failed(Error),
}

impl MemberWatchState {
    /// The state after `error` at `now`.
    pub(crate) fn apply_failure(
        &self,
        error: Error,
        now: Instant,
        failure_threshold: Duration,
    ) -> Self {
        // Only API errors count towards the threshold. The prober reports an unreachable member.
        let failing_since = match self {
            Self::Retrying(previous_error, since) if previous_error.has_response() => *since,
            _ => now,
        };
        // A 403 after a successful list can be transient: a restarted server forbids every request
        // until it has loaded its RBAC rules.
        let is_initially_forbidden =
            error.is_forbidden() && matches!(self, Self::Starting | Self::NotServed);
        let is_past_threshold = error.has_response() && now >= failing_since + failure_threshold;
        if is_initially_forbidden || is_past_threshold {
            Self::Failed(error)
        } else {
            Self::Retrying(error, failing_since)
        }
    }
}

pub(crate) struct MemberWatch {
    pub(crate) api_version: String,
    pub(crate) state: MemberWatchState,
    pub(crate) resource: Option<Arc<ServedResource>>,
    /// The highest resourceVersion that the watch has delivered.
    pub(crate) resource_version: u64,
    /// The objects that were read individually before the initial list completed.
    pub(crate) prefetched_keys: HashSet<ObjectKey>,
}

impl MemberWatch {
    fn new(api_version: String) -> Self {
        Self {
            api_version,
            state: MemberWatchState::Starting,
            resource: None,
            resource_version: 0,
            prefetched_keys: HashSet::default(),
        }
    }
}

#[derive(Clone)]
pub(crate) struct WatchConfig {
    pub(crate) client: Client,
    /// The namespaces of the member's access scope; empty for all.
    pub(crate) namespaces: Vec<String>,
}

pub(crate) struct MemberWatches {
    registry: WatchRegistry<Arc<GroupKind>, MemberWatch>,
    runner: WatchRunner<Arc<GroupKind>, MemberWatchEvent>,
    context: Arc<MemberContext>,
    /// `None` while the member is not ready. Watches are then registered, but have no task.
    config: Option<WatchConfig>,
}

impl MemberWatches {
    pub(crate) fn new(
        context: Arc<MemberContext>,
        sender: mpsc::Sender<MemberWatchMessage>,
    ) -> Self {
        Self {
            registry: WatchRegistry::default(),
            runner: WatchRunner::new(sender),
            context,
            config: None,
        }
    }

    pub(crate) fn get(&self, kind: &GroupKind) -> Option<&MemberWatch> {
        self.registry.get(kind)
    }

    pub(crate) fn get_mut(&mut self, kind: &GroupKind) -> Option<&mut MemberWatch> {
        self.registry.get_mut(kind)
    }

    /// The watch that sent `message`, unless it has been replaced.
    pub(crate) fn get_current_mut(
        &mut self,
        message: &MemberWatchMessage,
    ) -> Option<&mut MemberWatch> {
        self.registry.get_current_mut(message)
    }

    /// Starts a watch of `kind` if there is none. Any version returns all objects, so an existing
    /// watch changes to `api_version` only if its own version is not served.
    pub(crate) fn ensure_watch(&mut self, kind: &GroupKind, api_version: &str) {
        let needs_other_version = |watch: &MemberWatch| {
            matches!(watch.state, MemberWatchState::NotServed) && watch.api_version != api_version
        };
        if self.get(kind).is_none_or(needs_other_version) {
            self.registry.start_watch(
                Arc::new(kind.clone()),
                MemberWatch::new(api_version.to_owned()),
            );
            self.execute_commands();
        }
    }

    pub(crate) fn rediscover_watch(&mut self, kind: Arc<GroupKind>, api_version: String) {
        self.registry
            .rediscover_watch(kind, MemberWatch::new(api_version));
        self.execute_commands();
    }

    /// Makes the watches of unserved kinds poll discovery at their highest rate again.
    pub(crate) fn refresh_discovery(&self) {
        self.runner.refresh_discovery();
    }

    /// Restarts every watch with `config`, or stops their tasks if it is `None`.
    pub(crate) fn restart_watches(&mut self, config: Option<WatchConfig>) {
        self.config = config;
        let watches: Vec<_> = self
            .registry
            .iter()
            .map(|(kind, watch)| (kind.clone(), MemberWatch::new(watch.api_version.clone())))
            .collect();
        for (kind, watch) in watches {
            self.registry.start_watch(kind, watch);
        }
        self.execute_commands();
    }

    /// The Watching condition, which is False while any watch gets an API error other than a 410,
    /// or a 429 within the failure threshold.
    pub(crate) fn build_watching_condition(&self) -> Condition {
        let messages = self
            .registry
            .iter()
            .filter_map(|(kind, watch)| match &watch.state {
                MemberWatchState::Retrying(error, _) if error.is_throttled() => None,
                MemberWatchState::Retrying(error, _) | MemberWatchState::Failed(error)
                    if error.has_response() && !error.is_expired() =>
                {
                    Some(format!("{}: {error}", kind.kind))
                }
                _ => None,
            });
        match messages.min() {
            Some(message) => {
                Condition::new(WATCHING, ConditionStatus::False, "WatchFailed", &message)
            }
            None => Condition::new(WATCHING, ConditionStatus::True, "Watching", ""),
        }
    }

    /// The sorted kinds whose watch is failing with an error other than a 410 or a transient 429.
    pub(crate) fn list_unwatched_kinds(&self) -> Vec<String> {
        let mut kinds: Vec<_> = self
            .registry
            .iter()
            .filter(|(_, watch)| match &watch.state {
                MemberWatchState::Retrying(error, _) => {
                    !error.is_expired() && !error.is_throttled()
                }
                state => matches!(state, MemberWatchState::Failed(_)),
            })
            .map(|(kind, _)| kind.kind.clone())
            .collect();
        kinds.sort_unstable();
        kinds.dedup();
        kinds
    }

    fn execute_commands(&mut self) {
        for command in self.registry.take_commands() {
            let (WatchCommand::Start { key, .. } | WatchCommand::Stop { key }) = &command;
            let (Some(config), Some(watch)) = (&self.config, self.get(key)) else {
                self.runner.abort_task(key);
                continue;
            };
            let api_version = watch.api_version.clone();
            self.runner.execute_command(command, |sender| {
                run_watch(sender, self.context.clone(), config.clone(), api_version)
            });
        }
    }
}

async fn run_watch(
    sender: WatchSender<Arc<GroupKind>, MemberWatchEvent>,
    context: Arc<MemberContext>,
    config: WatchConfig,
    api_version: String,
) {
    let kind = &sender.key().kind;
    let to_discovery_event = |result| match result {
        Ok(resource) => MemberWatchEvent::Served(resource),
        Err(error) => MemberWatchEvent::Changed(WatcherEvent::Failed(error)),
    };
    let resource = sender
        .wait_until_served(&config.client, &api_version, kind, to_discovery_event)
        .await;
    let decode = |json: &str| WatchedObject::from_json(json, &api_version, kind, &context);
    let is_large_fleet =
        || context.member_count.load(Ordering::Relaxed) > MAX_UNLIMITED_MEMBER_COUNT;
    let query = ListQuery {
        label_selector: format!("{}={}", labels::HUB, context.hub_id),
        page_size: if is_large_fleet() {
            LIMITED_PAGE_SIZE
        } else {
            ListQuery::DEFAULT_PAGE_SIZE
        },
        // Drift is detected from managedFields, so only health needs the full object.
        metadata_only: !context.interpreters.borrow().has_status(&api_version, kind),
        ..ListQuery::new(resource)
    };
    let queries = query.split_by_namespace(&config.namespaces);
    let acquire_permit = || {
        OptionFuture::from(is_large_fleet().then(|| context.list_limiter.clone().acquire_permit()))
    };
    sender
        .list_and_watch_with_permit(
            &config.client,
            &queries,
            decode,
            MemberWatchEvent::Changed,
            acquire_permit,
        )
        .await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn synced_watch_fails_only_after_api_errors_exceed_timeout() {
        let forbidden = Error::from_status(http::StatusCode::FORBIDDEN, "");
        let unreachable = Error::Unreachable(String::new());
        let started_at = Instant::now();
        let apply_failure = |state: &MemberWatchState, error: &Error, seconds| {
            let now = started_at + Duration::from_secs(seconds);
            state.apply_failure(error.clone(), now, Duration::from_secs(15))
        };
        let is_failed = |state| matches!(state, MemberWatchState::Failed(_));
        assert!(is_failed(apply_failure(
            &MemberWatchState::Starting,
            &forbidden,
            0
        )));

        let synced = MemberWatchState::Synced(Arc::new(crate::api::SECRET.into()));
        let disconnected = apply_failure(&synced, &unreachable, 0);
        assert!(!is_failed(apply_failure(&disconnected, &unreachable, 600)));
        assert!(!is_failed(apply_failure(&disconnected, &forbidden, 600)));

        let rejected = apply_failure(&disconnected, &forbidden, 0);
        assert!(!is_failed(apply_failure(&rejected, &forbidden, 14)));
        assert!(is_failed(apply_failure(&rejected, &forbidden, 15)));
    }
}
