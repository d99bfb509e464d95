//! Executes the work of each application in the steps that [`Release::decide_step`] gives.

use std::sync::Arc;

use super::MemberWorker;
use crate::api::object::ObjectKey;
use crate::controller::member::watches::MemberWatchState;
use crate::propagation::sync::{
    CachedObject, ObjectSyncStatus, Release, ReleaseStep, Work, WorkItem,
};

pub(super) struct ReleaseState {
    release: Release,
    /// The step whose work is in the object store.
    step: ReleaseStep,
    /// Whether the last status of this work was healthy.
    is_healthy: bool,
}

impl MemberWorker {
    /// Replaces or withdraws the work of `application`.
    pub(super) fn replace_release(&mut self, application: &ObjectKey, work: Option<Arc<Work>>) {
        let step_work = match work {
            Some(work) => {
                let release = Release::new(work, &self.cluster_name);
                let step = self.decide_release_step(&release);
                let step_work = Arc::new(step.build_work(&release.work));
                let state = ReleaseState {
                    release,
                    step,
                    is_healthy: false,
                };
                self.releases.insert(application.clone(), state);
                Some(step_work)
            }
            None => {
                self.releases.remove(application);
                None
            }
        };
        self.objects.replace_work(application, step_work);
        self.enqueue_dependent_releases(application);
    }

    /// Reconciles the dirty objects, and the steps of the applications that they belong to. The
    /// steps are first, so that no request follows from a step that an event has outdated.
    pub(super) fn reconcile_releases_and_objects(&mut self) {
        self.advance_releases();
        self.reconcile_objects();
        while self.advance_releases() {
            self.reconcile_objects();
        }
    }

    /// Makes every application decide its step again.
    pub(super) fn enqueue_releases(&mut self) {
        self.unreported_templates
            .extend(self.releases.keys().cloned());
    }

    /// Decides the step of each application that has a new status. Returns whether any changed.
    fn advance_releases(&mut self) -> bool {
        let applications: Vec<ObjectKey> = (self.releases.keys())
            .filter(|application| self.unreported_templates.contains(application))
            .cloned()
            .collect();
        let mut has_changed = false;
        for application in &applications {
            has_changed |= self.advance_release(application);
        }
        has_changed
    }

    /// Returns whether the application's work or health changed.
    fn advance_release(&mut self, application: &ObjectKey) -> bool {
        let Some(state) = self.releases.get(application) else {
            return false;
        };
        let step = self.decide_release_step(&state.release);
        let has_new_work = !step.has_same_actions(&state.step);
        if has_new_work {
            let work = Arc::new(step.build_work(&state.release.work));
            self.objects.replace_work(application, Some(work));
        }
        let statuses = (self.objects.get_work(application))
            .and_then(|work| self.objects.collect_statuses(work));
        let is_healthy = statuses.is_some_and(|mut statuses| {
            step.convert_statuses(&mut statuses);
            (state.release).is_healthy(&statuses, &self.context.interpreters.borrow())
        });
        let has_new_health = is_healthy != state.is_healthy;
        if let Some(state) = self.releases.get_mut(application) {
            state.step = step;
            state.is_healthy = is_healthy;
        }
        if has_new_health {
            self.enqueue_dependent_releases(application);
        }
        has_new_work || has_new_health
    }

    /// Converts the statuses of the current step, if `template` is an application.
    pub(super) fn convert_release_statuses(
        &self,
        template: &ObjectKey,
        statuses: &mut [(ObjectKey, ObjectSyncStatus)],
    ) {
        if let Some(state) = self.releases.get(template) {
            state.step.convert_statuses(statuses);
        }
    }

    fn enqueue_dependent_releases(&mut self, dependency: &ObjectKey) {
        let dependents = (self.releases.iter())
            .filter(|(_, state)| state.release.dependencies.contains(dependency));
        self.unreported_templates
            .extend(dependents.map(|(key, _)| key.clone()));
    }

    fn decide_release_step(&self, release: &Release) -> ReleaseStep {
        let get_cached_object = |WorkItem { key, .. }: &WorkItem| {
            let state = self.objects.get(key);
            let desired = state.and_then(|state| state.find_desired_object(&release.work.template));
            CachedObject {
                live: state.and_then(|state| state.live.as_ref()),
                is_listed: self.watches.get(key.group_kind()).is_some_and(|watch| {
                    matches!(
                        watch.state,
                        MemberWatchState::Synced(_) | MemberWatchState::NotServed
                    )
                }),
                status: desired.and_then(|desired| desired.status.as_deref()),
            }
        };
        let objects: Vec<_> = release.work.items.iter().map(get_cached_object).collect();
        let unhealthy_dependency = (release.dependencies.iter())
            .find(|key| self.releases.get(key).is_none_or(|state| !state.is_healthy));
        release.decide_step(&objects, unhealthy_dependency)
    }
}
