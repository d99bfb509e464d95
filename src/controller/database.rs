//! The database operator. It reaches pods only through each member's API server, and
//! [`crate::database::replication`] makes its decisions. The reconciler of a group runs either on
//! the hub or, through [`run_group_controller`], on the member.
//!
//! ```text
//! DatabaseOperation --request--> StatefulSet <--state, status-- reconciler --role probes--> pods
//!     (hub)         <--outcome--  (member)                  (one per group)
//! ```

mod client;
mod exec_limiter;
mod exec_schedule;
mod exec_tasks;
mod operations;
mod reconciler;
mod standalone;
mod watches;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use client::{list_stateful_sets, read_replica_group};
use dashmap::DashMap;
use serde_json::Value;
pub(crate) use standalone::run_group_controller;
use tokio::sync::watch;
use tracing::Instrument;

use crate::api::cluster::AccessScope;
use crate::api::labels::HUB;
use crate::api::object::ObjectExt;
use crate::database::render::labels::CONTROLLER;
use crate::runtime::client::Client;
use crate::runtime::duration::parse_duration;
use crate::runtime::task::{AbortOnDropHandle, spawn_task};

/// The flags of the database operator.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "operator")]
pub(crate) struct OperatorConfig {
    /// Interval between role probes of a database in steady state; overrides the definition's period
    #[arg(long, default_value = "10s", value_name = "DURATION", value_parser = parse_duration)]
    pub(crate) role_probe_period: Duration,
}

/// A member's client, which is `None` while the member is not ready.
type ClientReceiver = watch::Receiver<Option<Client>>;

struct OperatorContext {
    hub_id: String,
    reconciler_context: Arc<ReconcilerContext>,
    member_clients: DashMap<String, ClientReceiver>,
}

struct ReconcilerContext {
    scope: GroupScope,
    config: OperatorConfig,
}

/// The replica groups that a process reconciles. No group is in the scope of both a hub and a
/// member's controller, so only one of them labels its pods.
enum GroupScope {
    /// The groups of the hub with this ID that have no controller on their member.
    Hub(String),
    /// The group whose StatefulSet has this name, if it has a controller on its member.
    Member(String),
}

impl GroupScope {
    fn build_label_selector(&self) -> String {
        match self {
            Self::Hub(hub_id) => format!("{HUB}={hub_id},!{CONTROLLER}"),
            Self::Member(name) => format!("{CONTROLLER}={name}"),
        }
    }

    fn contains_group(&self, stateful_set: &Value) -> bool {
        let controller = stateful_set.get_label(CONTROLLER);
        match self {
            Self::Hub(hub_id) => {
                stateful_set.get_label(HUB) == Some(hub_id) && controller.is_none()
            }
            Self::Member(name) => stateful_set.name() == name && controller == Some(name),
        }
    }
}

/// Removes a member's client from [`OperatorContext::member_clients`] when dropped, so that no
/// operation uses it after the member's tasks have ended or panicked.
struct MemberRegistration {
    context: Arc<OperatorContext>,
    cluster: String,
    client_receiver: ClientReceiver,
}

impl Drop for MemberRegistration {
    fn drop(&mut self) {
        // A restarted member may have registered already.
        self.context
            .member_clients
            .remove_if(&self.cluster, |_, receiver| {
                receiver.same_channel(&self.client_receiver)
            });
    }
}

/// Executes DatabaseOperations until it is dropped.
pub(crate) struct DatabaseOperator {
    context: Arc<OperatorContext>,
    _operation_dispatcher: AbortOnDropHandle<()>,
}

impl DatabaseOperator {
    /// Starts with no members. Operations are dispatched once `is_leader` is true.
    pub(crate) fn new(
        hub: Client,
        hub_id: &str,
        config: &OperatorConfig,
        mut is_leader: watch::Receiver<bool>,
    ) -> Self {
        let context = Arc::new(OperatorContext {
            hub_id: hub_id.to_owned(),
            reconciler_context: Arc::new(ReconcilerContext {
                scope: GroupScope::Hub(hub_id.to_owned()),
                config: config.clone(),
            }),
            member_clients: DashMap::new(),
        });
        let dispatcher = operations::dispatch_operations(hub, context.clone());
        Self {
            context,
            _operation_dispatcher: spawn_task(async move {
                if is_leader.wait_for(|is_leader| *is_leader).await.is_ok() {
                    dispatcher.await;
                }
            }),
        }
    }

    /// Reconciles the replica groups of `cluster` until the sender of `client_receiver` is dropped.
    /// Each new client restarts the reconcilers, with the current `get_access_scope()`.
    pub(crate) fn start_member(
        &self,
        cluster: &str,
        client_receiver: ClientReceiver,
        get_access_scope: impl Fn() -> AccessScope + Send + 'static,
        has_databases: watch::Receiver<bool>,
    ) {
        self.context
            .member_clients
            .insert(cluster.to_owned(), client_receiver.clone());
        let registration = MemberRegistration {
            context: self.context.clone(),
            cluster: cluster.to_owned(),
            client_receiver,
        };
        let supervisor = async move {
            let mut registration = registration;
            loop {
                let client = registration.client_receiver.borrow_and_update().clone();
                let _operator_task = client.map(|client| {
                    let operator = watches::run_member_operator(
                        client,
                        get_access_scope(),
                        has_databases.clone(),
                        registration.context.reconciler_context.clone(),
                    );
                    spawn_task(operator.in_current_span())
                });
                if registration.client_receiver.changed().await.is_err() {
                    break;
                }
            }
        };
        spawn_task(supervisor.instrument(tracing::info_span!("operator", cluster))).detach();
    }
}
