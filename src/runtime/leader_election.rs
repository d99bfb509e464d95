//! Leader election through a Lease. Timeouts use this process's monotonic clock, so clock skew
//! between hubs is harmless.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};

use super::client::{
    ApiRequest, Client, Error, ServedResource, build_object_path, ignore_not_found,
};
use super::task::TaskGroup;
use crate::api::LEASE;
use crate::api::labels::SYSTEM_NAMESPACE;

const LEASE_NAME: &str = "pennant";
/// How long a standby waits for a holder that does not renew.
const LEASE_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a leader works without a renewal. It is below [`LEASE_TIMEOUT`], so a leader stops
/// before a standby starts.
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(10);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(2);
const ACQUIRE_INTERVAL: Duration = Duration::from_millis(500);
/// The timeout of each request of a [`LeaseClient`].
pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);

/// Why a leader must stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum LeadershipLoss {
    #[error("another process holds the Lease")]
    HolderChanged,
    #[error("the Lease was not renewed within {} s", RENEWAL_TIMEOUT.as_secs())]
    RenewalTimedOut,
}

/// The requests of leader election.
pub(crate) trait LeaseClient {
    async fn get_lease(&self) -> Result<Option<Lease>, Error>;
    /// Replaces the version in `lease.metadata.resource_version`, or creates the Lease if that is
    /// `None`.
    async fn write_lease(&self, lease: Lease) -> Result<(), Error>;
    /// Removes the holder if it is `holder_identity`.
    async fn remove_holder(&self, holder_identity: &str) -> Result<(), Error>;
}

fn build_lease_path() -> String {
    build_object_path(LEASE, SYSTEM_NAMESPACE, LEASE_NAME)
}

impl LeaseClient for Client {
    async fn get_lease(&self) -> Result<Option<Lease>, Error> {
        ignore_not_found(
            self.request_json(ApiRequest::get(build_lease_path()).with_timeout(REQUEST_TIMEOUT))
                .await,
        )
    }

    async fn write_lease(&self, lease: Lease) -> Result<(), Error> {
        let request = match lease.metadata.resource_version {
            Some(_) => ApiRequest::replace(build_lease_path(), &json!(lease)),
            None => ApiRequest::create(
                ServedResource::from(LEASE).build_collection_path(SYSTEM_NAMESPACE),
                &json!(lease),
            ),
        };
        self.send_request(request.with_timeout(REQUEST_TIMEOUT))
            .await
            .map(drop)
    }

    async fn remove_holder(&self, holder_identity: &str) -> Result<(), Error> {
        let request = build_holder_removal(build_lease_path(), holder_identity);
        self.send_request(request.with_timeout(REQUEST_TIMEOUT))
            .await
            .map(drop)
    }
}

/// Returns the request that removes the holder of the Lease at `lease_path`, if it is `holder_identity`.
pub(crate) fn build_holder_removal(lease_path: String, holder_identity: &str) -> ApiRequest {
    let path = "/spec/holderIdentity";
    let patch = json!([
        {"op": "test", "path": path, "value": holder_identity},
        {"op": "remove", "path": path},
    ]);
    ApiRequest::json_patch(lease_path, &patch)
}

/// A version of the Lease, and when this process first read it.
struct ObservedLease {
    resource_version: Option<String>,
    observed_at: Instant,
}

pub(crate) struct LeaderElector<C = Client> {
    client: C,
    holder_identity: String,
}

impl<C: LeaseClient> LeaderElector<C> {
    pub(crate) fn new(client: C) -> Self {
        let hostname = std::env::var("HOSTNAME").unwrap_or_else(|_| LEASE_NAME.into());
        Self {
            client,
            holder_identity: format!("{hostname}_{:016x}", fastrand::u64(..)),
        }
    }

    /// Acquires the Lease, sets `is_leader`, and renews the Lease until it is lost. The deadline
    /// of `leader_tasks` follows the renewals, so they stop in time even if this task cannot run.
    pub(crate) async fn run_election(
        &self,
        is_leader: watch::Sender<bool>,
        leader_tasks: TaskGroup,
    ) -> LeadershipLoss {
        tracing::info!("waiting for the Lease");
        let mut observed = ObservedLease {
            resource_version: None,
            observed_at: Instant::now(),
        };
        // The start of the request, since a standby may observe the write from then on.
        let mut renewed_at = loop {
            let started_at = Instant::now();
            match self.try_acquire_or_renew(&mut observed).await {
                Ok(true) => break started_at,
                Ok(false) => {}
                Err(error) => tracing::debug!(%error, "cannot acquire the Lease"),
            }
            sleep(ACQUIRE_INTERVAL).await;
        };
        tracing::info!("acquired the Lease");
        leader_tasks.set_deadline(renewed_at + RENEWAL_TIMEOUT);
        is_leader.send_replace(true);
        loop {
            let renewal = async {
                sleep(RENEWAL_INTERVAL).await;
                (
                    Instant::now(),
                    self.try_acquire_or_renew(&mut observed).await,
                )
            };
            match timeout_at(renewed_at + RENEWAL_TIMEOUT, renewal).await {
                Ok((started_at, Ok(true))) => {
                    renewed_at = started_at;
                    leader_tasks.set_deadline(renewed_at + RENEWAL_TIMEOUT);
                }
                Ok((_, Ok(false))) => return LeadershipLoss::HolderChanged,
                Ok((_, Err(error))) => tracing::warn!(%error, "cannot renew the Lease"),
                Err(_) => return LeadershipLoss::RenewalTimedOut,
            }
        }
    }

    /// Lets a standby acquire the Lease immediately, if this process holds it.
    pub(crate) async fn release_lease(&self) {
        if let Err(error) = self.client.remove_holder(&self.holder_identity).await {
            tracing::debug!(%error, "did not release the Lease");
        }
    }

    /// Returns false if another holder has written the Lease within [`LEASE_TIMEOUT`].
    async fn try_acquire_or_renew(&self, observed: &mut ObservedLease) -> Result<bool, Error> {
        let stored = self.client.get_lease().await?.unwrap_or_default();
        let resource_version = stored.metadata.resource_version;
        if observed.resource_version != resource_version {
            *observed = ObservedLease {
                resource_version: resource_version.clone(),
                observed_at: Instant::now(),
            };
        }
        let holder = stored
            .spec
            .and_then(|spec| spec.holder_identity)
            .unwrap_or_default();
        if !holder.is_empty()
            && holder != self.holder_identity
            && observed.observed_at.elapsed() < LEASE_TIMEOUT
        {
            return Ok(false);
        }
        let lease = Lease {
            metadata: ObjectMeta {
                name: Some(LEASE_NAME.into()),
                resource_version,
                ..ObjectMeta::default()
            },
            spec: Some(LeaseSpec {
                holder_identity: Some(self.holder_identity.clone()),
                lease_duration_seconds: LEASE_TIMEOUT.as_secs().try_into().ok(),
                renew_time: Some(MicroTime(Timestamp::now())),
                ..LeaseSpec::default()
            }),
        };
        self.client.write_lease(lease).await.map(|()| true)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};
    use std::pin::{Pin, pin};

    use http::StatusCode;
    use tokio::time::timeout;

    use super::*;

    #[derive(Clone, Copy, Default)]
    enum LeaseServerFault {
        #[default]
        None,
        ServerError,
        NoResponse,
    }

    #[derive(Default)]
    struct FakeLeaseServer {
        lease: RefCell<Option<Lease>>,
        write_count: Cell<u32>,
        fault: Cell<LeaseServerFault>,
    }

    impl FakeLeaseServer {
        fn set_holder(&self, holder_identity: Option<&str>) {
            let spec = LeaseSpec {
                holder_identity: holder_identity.map(str::to_owned),
                ..LeaseSpec::default()
            };
            self.store_lease(Lease {
                spec: Some(spec),
                ..Lease::default()
            });
        }

        fn get_holder(&self) -> Option<String> {
            self.lease.borrow().clone()?.spec?.holder_identity
        }

        fn store_lease(&self, mut lease: Lease) {
            self.write_count.update(|count| count + 1);
            lease.metadata.resource_version = Some(self.write_count.get().to_string());
            self.lease.replace(Some(lease));
        }
    }

    impl LeaseClient for &FakeLeaseServer {
        async fn get_lease(&self) -> Result<Option<Lease>, Error> {
            match self.fault.get() {
                LeaseServerFault::None => Ok(self.lease.borrow().clone()),
                LeaseServerFault::ServerError => Err(Error::from_status(
                    StatusCode::INTERNAL_SERVER_ERROR,
                    "injected",
                )),
                LeaseServerFault::NoResponse => std::future::pending().await,
            }
        }

        async fn write_lease(&self, lease: Lease) -> Result<(), Error> {
            let stored_version = self
                .lease
                .borrow()
                .clone()
                .and_then(|stored| stored.metadata.resource_version);
            assert_eq!(lease.metadata.resource_version, stored_version);
            self.store_lease(lease);
            Ok(())
        }

        async fn remove_holder(&self, holder_identity: &str) -> Result<(), Error> {
            if self.get_holder().as_deref() == Some(holder_identity) {
                self.set_holder(None);
            }
            Ok(())
        }
    }

    /// Returns `None` if `election` is still running after `milliseconds`.
    async fn advance_election(
        election: Pin<&mut impl Future<Output = LeadershipLoss>>,
        milliseconds: u64,
    ) -> Option<LeadershipLoss> {
        timeout(Duration::from_millis(milliseconds), election)
            .await
            .ok()
    }

    #[tokio::test(start_paused = true)]
    async fn elector_creates_lease_and_renews_at_interval() {
        let server = FakeLeaseServer::default();
        let elector = LeaderElector::new(&server);
        let (sender, is_leader) = watch::channel(false);
        assert_eq!(
            advance_election(pin!(elector.run_election(sender, TaskGroup::new())), 61_000).await,
            None
        );
        assert!(*is_leader.borrow());
        assert_eq!(server.write_count.get(), 31);
        let spec = json!(server.lease.take())["spec"].take();
        assert_eq!(spec["holderIdentity"], elector.holder_identity);
        assert_eq!(spec["leaseDurationSeconds"], 15);
    }

    #[tokio::test(start_paused = true)]
    async fn standby_acquires_lease_only_after_timeout_without_renewal() {
        let server = FakeLeaseServer::default();
        let elector = LeaderElector::new(&server);
        let (sender, is_leader) = watch::channel(false);
        let mut election = pin!(elector.run_election(sender, TaskGroup::new()));
        for _ in 0..5 {
            server.set_holder(Some("other"));
            advance_election(election.as_mut(), 14_900).await;
            assert!(!*is_leader.borrow());
        }
        advance_election(election, 1000).await;
        assert!(*is_leader.borrow());
    }

    #[tokio::test(start_paused = true)]
    async fn standby_acquires_released_lease_at_next_poll() {
        let server = FakeLeaseServer::default();
        let leader = LeaderElector::new(&server);
        advance_election(
            pin!(leader.run_election(watch::Sender::default(), TaskGroup::new())),
            100,
        )
        .await;
        let standby = LeaderElector::new(&server);
        standby.release_lease().await;
        assert_eq!(server.get_holder().as_ref(), Some(&leader.holder_identity));
        let mut election = pin!(standby.run_election(watch::Sender::default(), TaskGroup::new()));
        advance_election(election.as_mut(), 100).await;
        leader.release_lease().await;
        advance_election(election, 500).await;
        assert_eq!(server.get_holder().as_ref(), Some(&standby.holder_identity));
    }

    #[tokio::test(start_paused = true)]
    async fn leader_stops_at_renewal_timeout_when_requests_fail_or_hang() {
        for fault in [LeaseServerFault::ServerError, LeaseServerFault::NoResponse] {
            let server = FakeLeaseServer::default();
            let elector = LeaderElector::new(&server);
            let mut election =
                pin!(elector.run_election(watch::Sender::default(), TaskGroup::new()));
            advance_election(election.as_mut(), 100).await;
            server.fault.set(fault);
            assert_eq!(advance_election(election.as_mut(), 9800).await, None);
            assert_eq!(
                advance_election(election, 200).await,
                Some(LeadershipLoss::RenewalTimedOut)
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn leader_continues_after_outage_shorter_than_renewal_timeout() {
        let server = FakeLeaseServer::default();
        let elector = LeaderElector::new(&server);
        let mut election = pin!(elector.run_election(watch::Sender::default(), TaskGroup::new()));
        advance_election(election.as_mut(), 100).await;
        server.fault.set(LeaseServerFault::ServerError);
        advance_election(election.as_mut(), 7000).await;
        server.fault.set(LeaseServerFault::None);
        assert_eq!(advance_election(election, 60_000).await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn leader_tasks_stop_at_renewal_timeout_while_elector_is_suspended() {
        let server = FakeLeaseServer::default();
        let elector = LeaderElector::new(&server);
        let tasks = TaskGroup::new();
        let mut election = pin!(elector.run_election(watch::Sender::default(), tasks.clone()));
        advance_election(election.as_mut(), 60_100).await;
        sleep(RENEWAL_TIMEOUT - RENEWAL_INTERVAL).await;
        assert!(tasks.run_future(async {}).await.is_ok());
        sleep(RENEWAL_INTERVAL).await;
        assert!(tasks.run_future(async {}).await.is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn leader_stops_when_holder_changes() {
        let server = FakeLeaseServer::default();
        let elector = LeaderElector::new(&server);
        let mut election = pin!(elector.run_election(watch::Sender::default(), TaskGroup::new()));
        advance_election(election.as_mut(), 100).await;
        server.set_holder(Some("other"));
        assert_eq!(
            advance_election(election, 2000).await,
            Some(LeadershipLoss::HolderChanged)
        );
    }
}
