//! The resources of replicas that were scheduled after the members last reported their capacity.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use jiff::{SignedDuration, Timestamp};

use super::PODS_RESOURCE;
use super::node_simulation::place_replicas;
use crate::api::node_pool::NodePool;
use crate::api::object::ObjectKey;
use crate::propagation::interpreter::WorkloadRequirements;

/// The time for a member to create the pods, and for its next summary to reach the scheduler.
const RESERVATION_TIMEOUT: SignedDuration = SignedDuration::from_secs(15);

/// The replicas that one plan adds.
#[derive(Clone, Debug)]
pub(crate) struct CapacityReservation {
    pub(crate) template: ObjectKey,
    pub(crate) workload: WorkloadRequirements,
    /// By cluster name.
    pub(crate) added_replicas: Vec<(String, i64)>,
    pub(crate) scheduled_at: Timestamp,
}

impl CapacityReservation {
    /// Rounded up to a second, so that a member's nodes are simulated again at most that often.
    fn compute_expiry(&self) -> Timestamp {
        let fraction = self.scheduled_at.subsec_nanosecond();
        let rounding = SignedDuration::from_nanos((-i64::from(fraction)).rem_euclid(1_000_000_000));
        self.scheduled_at + rounding + RESERVATION_TIMEOUT
    }
}

/// The reservations on one cluster.
#[derive(Debug, Default)]
pub(super) struct ClusterReservations {
    /// Each with its replicas on this cluster, the oldest first.
    entries: VecDeque<(Arc<CapacityReservation>, i64)>,
    /// The sum over `entries`, by resource name.
    amounts: Vec<(String, f64)>,
    /// A cache. Its result depends only on `entries` and the reported pools.
    simulation: Mutex<NodeSimulation>,
}

#[derive(Debug, Default)]
struct NodeSimulation {
    reported_pools: Arc<Vec<NodePool>>,
    /// `reported_pools`, less the first `entry_count` entries.
    remaining_pools: Vec<NodePool>,
    entry_count: usize,
}

impl Clone for ClusterReservations {
    fn clone(&self) -> Self {
        Self {
            entries: self.entries.clone(),
            amounts: self.amounts.clone(),
            simulation: Mutex::default(),
        }
    }
}

impl ClusterReservations {
    pub(super) fn get_amount(&self, resource: &str) -> f64 {
        let entry = self.amounts.iter().find(|(name, _)| name == resource);
        entry.map_or(0.0, |(_, amount)| *amount)
    }

    /// Calls `read_pools` with what is free in `reported_pools` once the reserved replicas run.
    pub(super) fn with_remaining_pools<T>(
        &self,
        reported_pools: &Arc<Vec<NodePool>>,
        read_pools: impl FnOnce(&[NodePool]) -> T,
    ) -> T {
        let mut simulation = (self.simulation.lock()).unwrap_or_else(PoisonError::into_inner);
        if simulation.entry_count == 0 || !Arc::ptr_eq(&simulation.reported_pools, reported_pools) {
            *simulation = NodeSimulation {
                reported_pools: reported_pools.clone(),
                remaining_pools: reported_pools.to_vec(),
                entry_count: 0,
            };
        }
        for (reservation, replicas) in self.entries.range(simulation.entry_count..) {
            place_replicas(
                &mut simulation.remaining_pools,
                &reservation.workload,
                *replicas,
            );
        }
        simulation.entry_count = self.entries.len();
        read_pools(&simulation.remaining_pools)
    }

    fn add_amounts(&mut self, workload: &WorkloadRequirements, replicas: i64) {
        let requests =
            (workload.requests.iter()).map(|(name, request)| (name.as_str(), request.to_f64()));
        for (resource, request) in requests.chain([(PODS_RESOURCE, 1.0)]) {
            let addend = request * replicas as f64;
            match self.amounts.iter_mut().find(|(name, _)| name == resource) {
                Some((_, amount)) => *amount += addend,
                None => self.amounts.push((resource.to_owned(), addend)),
            }
        }
    }
}

/// The reservations that have not expired.
#[derive(Clone, Debug, Default)]
pub(crate) struct ReservationLedger {
    /// The oldest first.
    reservations: VecDeque<Arc<CapacityReservation>>,
    by_cluster: foldhash::HashMap<String, Arc<ClusterReservations>>,
}

impl ReservationLedger {
    pub(super) fn get_cluster_reservations(&self, cluster: &str) -> Option<&ClusterReservations> {
        self.by_cluster.get(cluster).map(Arc::as_ref)
    }

    /// When capacity that is reserved now starts to be released.
    pub(crate) fn get_next_expiry(&self) -> Option<Timestamp> {
        Some(self.reservations.front()?.compute_expiry())
    }

    pub(crate) fn add_reservation(&mut self, reservation: Arc<CapacityReservation>) {
        for (cluster, replicas) in &reservation.added_replicas {
            let reserved = Arc::make_mut(self.by_cluster.entry(cluster.clone()).or_default());
            reserved.entries.push_back((reservation.clone(), *replicas));
            reserved.add_amounts(&reservation.workload, *replicas);
        }
        self.reservations.push_back(reservation);
    }

    /// Removes `reservation`, whose plan was not stored.
    pub(crate) fn cancel_reservation(&mut self, reservation: &CapacityReservation) {
        let index = self
            .reservations
            .iter()
            .rposition(|other| other.template == reservation.template);
        if let Some(reservation) = index.and_then(|index| self.reservations.remove(index)) {
            self.remove_from_clusters(&reservation);
        }
    }

    /// Removes the reservation of `template` and all later ones, which its plan did not see.
    pub(crate) fn rewind_to_template(&mut self, template: &ObjectKey) {
        let index = self
            .reservations
            .iter()
            .position(|reservation| reservation.template == *template);
        for reservation in self
            .reservations
            .split_off(index.unwrap_or(self.reservations.len()))
        {
            self.remove_from_clusters(&reservation);
        }
    }

    pub(crate) fn remove_expired(&mut self, now: Timestamp) {
        while self.get_next_expiry().is_some_and(|expiry| expiry <= now)
            && let Some(reservation) = self.reservations.pop_front()
        {
            self.remove_from_clusters(&reservation);
        }
    }

    fn remove_from_clusters(&mut self, reservation: &Arc<CapacityReservation>) {
        for (cluster, replicas) in &reservation.added_replicas {
            let Some(reserved) = self.by_cluster.get_mut(cluster).map(Arc::make_mut) else {
                continue;
            };
            let is_same = |(other, _): &(Arc<_>, i64)| Arc::ptr_eq(other, reservation);
            if let Some(index) = reserved.entries.iter().position(is_same) {
                reserved.entries.remove(index);
                reserved.add_amounts(&reservation.workload, -replicas);
                let simulation = reserved.simulation.get_mut();
                simulation
                    .unwrap_or_else(PoisonError::into_inner)
                    .entry_count = 0;
            }
            if reserved.entries.is_empty() {
                self.by_cluster.remove(cluster);
            }
        }
    }
}
