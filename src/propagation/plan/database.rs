//! Renders a database: applies its own overrides, renders each distinct result once, applies the
//! overrides of the rendered objects, and substitutes each member's generated secrets.

pub(super) mod replication;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use serde_json::Value;

use self::replication::Replication;
use super::expander::{Expander, ExpansionInput, ExpansionPlan};
use super::render::list_dependencies;
use super::render_group::ManifestJson;
use super::{RenderGroup, RenderOutcome, RenderedManifest, SuspendReason};
use crate::api::binding::{BindingDependency, ObjectRef};
use crate::api::cluster::Cluster;
use crate::api::object::{ObjectExt, set_metadata_entry};
use crate::api::propagation::ConflictResolution;
use crate::api::secret::merge_string_data;
use crate::api::{self, FieldError, ValidationErrors, budget};
use crate::database;
use crate::database::render::cross_cluster::{self, ReplicationState, SHARED_RECORD};
use crate::database::render::{
    GeneratedSecrets, LocatedStorageSpec, MemberSecretRecord, RenderedDatabase, TerminationPolicy,
    contains_placeholder, labels,
};
use crate::propagation::overrides;
use crate::propagation::overrides::{AppliedRule, OverriddenObject};
use crate::propagation::plan::TemplateUsage;

/// The render cache is cleared when it holds this much.
const MAX_CACHE_BYTES: usize = 32 << 20;
/// The limit for the distinct renders that a plan's tasks retain. The remaining clusters get their
/// tasks from a later plan, which the records of the first tasks cause.
const MAX_TASK_BYTES: usize = 256 << 20;

/// The database-specific results of a plan. Empty for any other template.
#[derive(Clone, Default)]
pub struct DatabasePlan {
    /// The tasks to run, each with the name of its member cluster.
    pub tasks: Vec<(String, DatabaseTask)>,
    /// Set if the database is being deleted and its termination policy allows that.
    pub(crate) termination_policy: Option<TerminationPolicy>,
    /// Each render's storage spec and clusters. Only set in a preview, which has no secret records.
    pub(crate) storage_specs: Vec<(LocatedStorageSpec, Vec<Arc<Cluster>>)>,
}

/// A request sequence that the hub runs for one member of a database.
#[derive(Clone)]
pub enum DatabaseTask {
    /// Store the first [`MemberSecretRecord`], with any values that exist on the member.
    Adopt {
        /// The desired state on the member.
        rendered_database: Arc<RenderedDatabase>,
        /// Whether to adopt a database that this hub does not manage.
        overwrite: bool,
    },
    /// Store the record again, with the current storage spec and renewed certificates.
    Renew(Arc<RenderedDatabase>),
    /// After the pods are deleted, annotate or delete the PVCs and backups. The result is a
    /// [`CleanupResult`](super::CleanupResult).
    CleanUp {
        /// Selects the PVCs and backups to delete.
        policy: TerminationPolicy,
        /// The annotation value for retained PVCs.
        last_applied: String,
        /// The content hash of the database's template.
        content_hash: String,
    },
}

/// Renders one database for its clusters.
pub(super) struct DatabaseRenderer<'a> {
    expansion: ExpansionInput<'a>,
    render_cache: HashMap<String, Result<Arc<RenderedDatabase>, ValidationErrors>>,
    cache_bytes: usize,
    task_bytes: usize,
    replication: Replication,
    /// A replicated database with no override, which every member must be compatible with.
    baseline: Option<Arc<RenderedDatabase>>,
    plan: ExpansionPlan,
}

/// How a database without `spec.roles` is rendered.
#[derive(Clone, Copy, PartialEq)]
enum RoleDefault {
    Absent,
    EmptyList,
}

/// The manifests that some clusters share after all overrides.
struct DatabaseVariant {
    rendered_database: Arc<RenderedDatabase>,
    /// Each manifest, and its JSON if that has a placeholder for a per-member value.
    objects: Vec<(Arc<RenderedManifest>, Option<Arc<str>>)>,
    dependencies: Vec<BindingDependency>,
}

impl DatabaseVariant {
    fn build_group(
        &self,
        clusters: Vec<Arc<Cluster>>,
        objects: Result<Vec<Arc<RenderedManifest>>, SuspendReason>,
    ) -> RenderGroup {
        match objects {
            Ok(objects) => RenderGroup {
                dependencies: self.dependencies.clone(),
                ..RenderGroup::new(clusters, RenderOutcome::Manifests(objects))
            },
            Err(reason) => RenderGroup::from_suspension(clusters, reason),
        }
    }
}

impl Expander for DatabaseRenderer<'_> {
    fn render_groups(
        &mut self,
        overridden: OverriddenObject,
        clusters: Vec<Arc<Cluster>>,
        usage: &mut TemplateUsage,
    ) -> Vec<RenderGroup> {
        let OverriddenObject {
            object,
            applied_rules,
            ..
        } = overridden;
        // Without the agent, a role that was removed together with `spec.roles` would keep its login.
        let (former_role_clusters, clusters): (Vec<_>, Vec<_>) = (clusters.into_iter())
            .partition(|cluster| object["spec"]["roles"].is_null() && self.had_roles(cluster));
        let mut groups = Vec::new();
        if !former_role_clusters.is_empty() {
            let result = self.render_database(object.clone(), RoleDefault::EmptyList);
            groups = self.build_groups(result, former_role_clusters, &applied_rules, usage);
        }
        if !clusters.is_empty() {
            let result = self.render_database(object, RoleDefault::Absent);
            groups.extend(self.build_groups(result, clusters, &applied_rules, usage));
        }
        groups
    }

    fn finish_expansion(self: Box<Self>, groups: &mut [RenderGroup]) -> ExpansionPlan {
        if let Replication::Active(ReplicationState { primary, .. }) = &self.replication {
            let omits_primary = |group: &&mut RenderGroup| {
                matches!(group.outcome, RenderOutcome::Omitted) && group.contains_cluster(primary)
            };
            for group in groups.iter_mut().filter(omits_primary) {
                let cause = format!(
                    "an override cannot omit the primary cluster {primary}; switch over first"
                );
                group.outcome = RenderOutcome::Suspended(SuspendReason::from_error(cause));
            }
        }
        self.plan
    }
}

impl<'a> DatabaseRenderer<'a> {
    pub(super) fn new(expansion: ExpansionInput<'a>) -> Self {
        let key = &expansion.input.template.key;
        let mut renderer = Self {
            expansion,
            replication: expansion
                .context
                .resolve_replication(key, Some(&expansion.input.template.uid)),
            baseline: None,
            render_cache: HashMap::new(),
            cache_bytes: 0,
            task_bytes: 0,
            plan: ExpansionPlan::default(),
        };
        if !matches!(renderer.replication, Replication::Independent) {
            let input_keys = &mut renderer.plan.input_keys;
            input_keys.insert(cross_cluster::build_scripts_key());
            // A preview reads the policy's status instead, since a tenant cannot read this Secret.
            if !expansion.context.is_preview() {
                input_keys.insert(ReplicationState::build_secret_key(key));
            }
            renderer.baseline = renderer
                .render_database(expansion.template.clone(), RoleDefault::Absent)
                .ok();
        }
        renderer
    }

    /// Whether the stored binding shows that the database had `spec.roles` on `cluster`.
    fn had_roles(&self, cluster: &Cluster) -> bool {
        let is_role_secret = |object: &ObjectRef| {
            object.kind == api::SECRET.kind
                && object.name.ends_with(database::render::AGENT_NAME_SUFFIX)
        };
        self.expansion.input.prior_binding.is_some_and(|binding| {
            let spec = &binding.spec;
            (spec.rendered_objects.iter()).any(|rendered| is_role_secret(&rendered.object))
                && (spec.list_objects_on_cluster(&cluster.name).into_iter()).any(is_role_secret)
        })
    }

    fn build_groups(
        &mut self,
        result: Result<Arc<RenderedDatabase>, ValidationErrors>,
        clusters: Vec<Arc<Cluster>>,
        applied_rules: &[AppliedRule],
        usage: &mut TemplateUsage,
    ) -> Vec<RenderGroup> {
        let rendered_database = match result {
            Ok(rendered_database) => rendered_database,
            Err(validation_errors) => {
                return vec![RenderGroup {
                    applied_rules: applied_rules.to_vec(),
                    ..RenderGroup::from_error(clusters, &validation_errors)
                }];
            }
        };
        if self.expansion.context.is_preview() {
            self.plan
                .database
                .storage_specs
                .push((rendered_database.storage.clone(), clusters.clone()));
        }
        let mut groups = Vec::new();
        for clusters in
            self.expansion
                .partition_clusters(&rendered_database.objects, clusters, usage)
        {
            let _budget = budget::fork_render();
            let start_index = groups.len();
            match self.build_variant(&rendered_database, &clusters[0], applied_rules) {
                Ok(variant) if self.expansion.context.is_preview() => {
                    groups.extend(self.render_preview_groups(&variant, clusters, usage))
                }
                Ok(variant) => groups.extend(
                    clusters
                        .into_iter()
                        .map(|cluster| self.render_member_group(&variant, cluster, usage)),
                ),
                Err(reason) => groups.push(RenderGroup::from_suspension(clusters, reason)),
            }
            for group in &mut groups[start_index..] {
                if budget::get_plan_error().is_none() {
                    group.applied_rules = applied_rules.to_vec();
                    group.charge_plan_memory();
                }
            }
        }
        groups
    }

    fn render_database(
        &mut self,
        mut database: Value,
        role_default: RoleDefault,
    ) -> Result<Arc<RenderedDatabase>, ValidationErrors> {
        if database["spec"]["terminationPolicy"]
            != self.expansion.template["spec"]["terminationPolicy"]
        {
            let message = "cannot be overridden, since the override policy may be deleted before \
                           the database";
            return Err(ValidationErrors(vec![FieldError::new(
                "spec.terminationPolicy",
                message,
            )]));
        }
        if let Replication::Active(_) = self.replication {
            cross_cluster::validate_replicated_spec(self.expansion.template, &database)?;
        }
        if role_default == RoleDefault::EmptyList {
            database["spec"]["roles"] = Value::Array(Vec::new());
        }
        overrides::remove_override_annotations(&mut database);
        // Secret records are matched by UID, so no override may change it.
        database["metadata"]["uid"] = self.expansion.template["metadata"]["uid"].clone();
        let cache_key = database.to_string();
        if let Some(rendered) = self.render_cache.get(&cache_key) {
            return rendered.clone();
        }
        let render_result =
            database::render::render_database(&database, &self.expansion.context.catalog);
        self.plan.input_keys.extend(render_result.read_keys);
        for warning in render_result.warnings {
            self.plan.add_warning(warning);
        }
        let rendered = render_result.rendered.and_then(|mut rendered| {
            if let Replication::Active(state) = &self.replication {
                rendered.add_replication(state.expose, &self.expansion.context.catalog)?;
            }
            Ok(Arc::new(rendered))
        });
        if self.cache_bytes > MAX_CACHE_BYTES {
            self.render_cache.clear();
            self.cache_bytes = 0;
        }
        self.cache_bytes += cache_key.len() + budget::get_render_memory();
        self.render_cache.insert(cache_key, rendered.clone());
        rendered
    }

    /// Applies the overrides of `cluster`, which stands for its whole partition.
    fn build_variant(
        &self,
        rendered_database: &Arc<RenderedDatabase>,
        cluster: &Cluster,
        database_rules: &[AppliedRule],
    ) -> Result<DatabaseVariant, SuspendReason> {
        budget::check_limits().map_err(SuspendReason::from_error)?;
        let mut objects = Vec::new();
        for original in &rendered_database.objects {
            let (mut object, object_rules) =
                match self.expansion.apply_overrides(original, cluster, None)? {
                    Some(overridden) if overridden.is_omitted => continue,
                    Some(overridden) => (overridden.object, overridden.applied_rules),
                    None => (original.clone(), Vec::new()),
                };
            // The database itself does not exist on the member, so its StatefulSets record its
            // rules.
            if object.kind() == "StatefulSet" && !database_rules.is_empty() {
                let mut rules = [database_rules, &object_rules].concat();
                rules.sort_by_key(|rule| !rule.policy.key.namespace().is_empty());
                overrides::write_override_annotations(&mut object, &rules);
            }
            objects.push(object);
        }
        if let Some(baseline) = &self.baseline {
            (baseline.validate_replicated_objects(&objects)).map_err(SuspendReason::from_error)?;
        }
        rendered_database
            .finalize_stateful_sets(&mut objects)
            .map_err(SuspendReason::from_error)?;

        let build_account_ref =
            |name: &String| ObjectRef::new("v1", &api::SERVICE_ACCOUNT.build_key("", name));
        let accounts = rendered_database
            .supplied_accounts
            .iter()
            .map(build_account_ref);
        let storage_secret = rendered_database.storage_secret.iter();
        let mut dependencies: Vec<_> = accounts
            .chain(
                storage_secret.map(|name| ObjectRef::new("v1", &api::SECRET.build_key("", name))),
            )
            .map(|object| BindingDependency {
                object,
                ..BindingDependency::default()
            })
            .collect();
        if self.expansion.scheduling.has_propagate_deps() {
            let secrets = rendered_database
                .render_secrets(&GeneratedSecrets::new_placeholder())
                .map_err(SuspendReason::from_error)?;
            let rendered_refs: BTreeSet<_> = rendered_database
                .objects
                .iter()
                .chain(&secrets)
                .map(ObjectRef::from_object)
                .collect();
            for object in &objects {
                let object_dependencies = list_dependencies(self.expansion.context, object)
                    .map_err(SuspendReason::from_error)?;
                dependencies.extend(
                    object_dependencies
                        .into_iter()
                        .filter(|dependency| !rendered_refs.contains(&dependency.object)),
                );
            }
        }
        let rendered = objects.iter().map(|object| {
            let manifest = self.expansion.render_manifest(object)?;
            let json = manifest.json();
            let source: Option<Arc<str>> = contains_placeholder(&json).then(|| (*json).into());
            Ok((Arc::new(manifest), source))
        });
        Ok(DatabaseVariant {
            rendered_database: rendered_database.clone(),
            objects: rendered.collect::<Result<_, SuspendReason>>()?,
            dependencies,
        })
    }

    /// On a hub, each member has its own generated secrets and therefore its own group.
    fn render_member_group(
        &mut self,
        variant: &DatabaseVariant,
        cluster: Arc<Cluster>,
        usage: &mut TemplateUsage,
    ) -> RenderGroup {
        let generated = self.resolve_generated_secrets(&variant.rendered_database, &cluster);
        let objects = generated
            .and_then(|own| self.select_shared_secrets(own, &variant.rendered_database, &cluster))
            .and_then(|generated| self.render_manifests(variant, generated, &cluster, usage));
        variant.build_group(vec![cluster], objects)
    }

    /// With placeholder secrets, clusters differ only if an override policy selects a Secret.
    fn render_preview_groups(
        &self,
        variant: &DatabaseVariant,
        clusters: Vec<Arc<Cluster>>,
        usage: &mut TemplateUsage,
    ) -> Vec<RenderGroup> {
        let placeholders = GeneratedSecrets::new_placeholder();
        let can_differ = variant
            .rendered_database
            .render_secrets(&placeholders)
            .iter()
            .flatten()
            .any(|secret| self.expansion.has_overrides(secret));
        let mut groups: Vec<RenderGroup> = Vec::new();
        let mut indices_by_secrets: HashMap<Vec<ManifestJson>, usize> = HashMap::new();
        for clusters in clusters.chunks(if can_differ { 1 } else { clusters.len().max(1) }) {
            let objects = match &self.replication {
                Replication::Pending(reason) => Err(reason.clone()),
                _ => self.render_manifests(variant, &placeholders, &clusters[0], usage),
            };
            if let Ok(objects) = &objects {
                let secrets = objects
                    .iter()
                    .filter(|object| object.is_secret())
                    .map(|object| object.json.clone());
                let index = *indices_by_secrets
                    .entry(secrets.collect())
                    .or_insert(groups.len());
                if let Some(existing_group) = groups.get_mut(index) {
                    existing_group.clusters.extend_from_slice(clusters);
                    continue;
                }
            }
            groups.push(variant.build_group(clusters.to_vec(), objects));
        }
        groups
    }

    /// Adds `task`, which retains `rendered_database`, unless that exceeds `MAX_TASK_BYTES`.
    fn add_task(
        &mut self,
        cluster: &str,
        task: DatabaseTask,
        rendered_database: &Arc<RenderedDatabase>,
    ) {
        let is_retained = self
            .plan
            .database
            .tasks
            .last()
            .is_some_and(|(_, task)| match task {
                DatabaseTask::Adopt {
                    rendered_database: retained,
                    ..
                }
                | DatabaseTask::Renew(retained) => Arc::ptr_eq(retained, rendered_database),
                DatabaseTask::CleanUp { .. } => false,
            });
        if !is_retained {
            if self.task_bytes > MAX_TASK_BYTES {
                return;
            }
            self.task_bytes += budget::get_render_memory();
        }
        self.plan.database.tasks.push((cluster.to_owned(), task));
    }

    /// The stored generated secrets for `cluster`, which is suspended until they are stored.
    fn resolve_generated_secrets(
        &mut self,
        rendered_database: &Arc<RenderedDatabase>,
        cluster: &Cluster,
    ) -> Result<&'a GeneratedSecrets, SuspendReason> {
        let context = self.expansion.context;
        let template = self.expansion.input.template;
        let key = MemberSecretRecord::build_secret_key(&template.key, &cluster.name);
        self.plan.input_keys.insert(key.clone());
        let record = context
            .catalog
            .get_record(&key)
            .map_err(SuspendReason::from_error)?
            .filter(|record| record.database_uid == template.uid);
        let build_pending_reason = || match context.database_errors.get(&key) {
            Some(error) => SuspendReason::from_error(error),
            None => SuspendReason::new("waiting for the generated passwords and keys to be stored"),
        };
        let Some(record) = record else {
            let task = DatabaseTask::Adopt {
                rendered_database: rendered_database.clone(),
                overwrite: self.expansion.get_conflict_resolution()
                    == ConflictResolution::Overwrite,
            };
            self.add_task(&cluster.name, task, rendered_database);
            return Err(build_pending_reason());
        };
        let record_status = record
            .compute_status(rendered_database, self.expansion.input.now)
            .map_err(SuspendReason::from_error)?;
        if record_status.is_outdated {
            let task = DatabaseTask::Renew(rendered_database.clone());
            self.add_task(&cluster.name, task, rendered_database);
        }
        self.plan.requeue_at = self
            .plan
            .requeue_at
            .into_iter()
            .chain(record_status.renewal_time)
            .min();
        if record_status.is_complete {
            Ok(&record.generated)
        } else {
            Err(build_pending_reason())
        }
    }

    /// The secrets that all members of a replicated database share, or else the member's `own`.
    fn select_shared_secrets(
        &mut self,
        own: &'a GeneratedSecrets,
        rendered_database: &Arc<RenderedDatabase>,
        cluster: &Cluster,
    ) -> Result<&'a GeneratedSecrets, SuspendReason> {
        let is_primary = match &self.replication {
            Replication::Independent => return Ok(own),
            Replication::Pending(reason) => return Err(reason.clone()),
            Replication::Active(state) if state.unfenced.contains(&cluster.name) => {
                return Err(SuspendReason::new(
                    "waiting to fence the cluster after a failover",
                ));
            }
            Replication::Active(state) => state.primary == cluster.name,
        };
        let template = self.expansion.input.template;
        let key = MemberSecretRecord::build_secret_key(&template.key, SHARED_RECORD);
        self.plan.input_keys.insert(key.clone());
        let build_pending_reason =
            || SuspendReason::new("waiting for the shared passwords and keys to be stored");
        let record = (self.expansion.context.catalog.get_record(&key))
            .map_err(SuspendReason::from_error)?
            .filter(|record| record.database_uid == template.uid)
            .ok_or_else(build_pending_reason)?;
        let status = (record.compute_shared_status(rendered_database, self.expansion.input.now))
            .map_err(SuspendReason::from_error)?;
        // Only one member renews it, since overrides can give each other host names.
        if is_primary {
            if status.is_outdated {
                let task = DatabaseTask::Renew(rendered_database.clone());
                self.add_task(SHARED_RECORD, task, rendered_database);
            }
            self.plan.requeue_at = self
                .plan
                .requeue_at
                .into_iter()
                .chain(status.renewal_time)
                .min();
        }
        (status.is_complete.then_some(&record.generated)).ok_or_else(build_pending_reason)
    }

    /// The manifests of `cluster`: the overridden Secrets, then the other objects with the member's
    /// values substituted.
    fn render_manifests(
        &self,
        variant: &DatabaseVariant,
        generated: &GeneratedSecrets,
        cluster: &Cluster,
        usage: &mut TemplateUsage,
    ) -> Result<Vec<Arc<RenderedManifest>>, SuspendReason> {
        let _budget = budget::fork_render();
        budget::check_cpu_time().map_err(SuspendReason::from_error)?;
        let mut secrets = Vec::new();
        for secret in variant
            .rendered_database
            .render_secrets(generated)
            .map_err(SuspendReason::from_error)?
        {
            match self
                .expansion
                .apply_overrides(&secret, cluster, Some(usage))?
            {
                None => secrets.push(secret),
                Some(OverriddenObject {
                    is_omitted: true, ..
                }) => {}
                Some(OverriddenObject { mut object, .. }) => {
                    merge_string_data(&mut object);
                    if object.kind() == "ConfigMap" {
                        set_metadata_entry(&mut object, "annotations", labels::SENSITIVE, "true");
                    }
                    secrets.push(object);
                }
            }
        }
        let substitute_values = |manifest: &RenderedManifest, source: &Arc<str>| {
            let database = &variant.rendered_database;
            let json =
                database.substitute_member_values(&manifest.key, source, generated, &secrets);
            let member = match &self.replication {
                Replication::Active(state) => &state.origin,
                _ => &cluster.name,
            };
            let json = generated.substitute_member_name(json, member);
            let manifest = RenderedManifest {
                fingerprint: generated.compute_keyed_hash(&json),
                json: ManifestJson::from_shared_source(json, source),
                ..manifest.clone()
            };
            budget::check_cpu_time().map_err(SuspendReason::from_error)?;
            Ok::<_, SuspendReason>(Arc::new(manifest))
        };
        let mut manifests = Vec::new();
        for secret in &secrets {
            let manifest = self.expansion.render_manifest(secret)?;
            manifests.push(substitute_values(&manifest, &(*manifest.json()).into())?);
        }
        for (manifest, source) in &variant.objects {
            let Some(source) = source else {
                manifests.push(manifest.clone());
                continue;
            };
            let substituted = substitute_values(manifest, source)?;
            budget::charge_plan_memory(substituted.json.get_own_bytes())
                .map_err(SuspendReason::from_error)?;
            manifests.push(substituted);
        }
        Ok(manifests)
    }
}
