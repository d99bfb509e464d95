//! The ConfigMaps that are rendered from a component's config and script templates.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Container, PodSpec, VolumeMount};
use serde_json::{Value, json};

use super::catalog::{CatalogEntry, TrackingReader, extract_text_data};
use super::component::{ResolvedComponent, ResolvedDatabase};
use super::definition::{ConfigConstraintSpec, TemplateSpec, resolve_namespace};
use super::generated_secrets::GeneratedSecrets;
use super::replica_group_spec::ConfigReloadSpec;
use super::spec::StringMap;
use super::template::TemplateInputs;
use super::{MAX_CONFIG_MAP_BYTES, admission, labels, parameters, pod, workload};
use crate::api::object::{ObjectExt, set_metadata_entry};
use crate::api::selector::is_valid_label_value;
use crate::api::{self, FieldError};

/// One `configSpecs` or `scriptSpecs` item of a component.
pub(crate) struct ConfigTemplate {
    pub(crate) spec: TemplateSpec,
    pub(crate) constraint: Option<Arc<ConfigConstraintSpec>>,
    /// Whether the files contain a password or a key, and are therefore rendered per member.
    pub(crate) is_secret: bool,
    /// Whether a reload command or sidecar applies dynamic parameters without a restart.
    pub(crate) is_reloaded: bool,
    base_object: Value,
    template: Arc<CatalogEntry>,
    inputs: Arc<TemplateInputs>,
}

pub(crate) struct RenderedConfig {
    /// The ConfigMap of files, followed by the ConfigMap of `asEnvFrom` variables if there is one.
    pub(crate) objects: Vec<Value>,
    pub(crate) is_secret: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum TemplateKind {
    Config,
    Script,
}
/// Loads the component's config and script templates, sorted by name.
pub(crate) fn load_config_templates(
    reader: &TrackingReader,
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
    pod: &PodSpec,
    variables: &StringMap,
    warnings: &mut Vec<FieldError>,
) -> Result<Vec<ConfigTemplate>, String> {
    let scripts = component
        .definition
        .script_specs
        .iter()
        .map(|spec| (spec, TemplateKind::Script));
    let mut specs: Vec<_> = component
        .configs
        .iter()
        .map(|spec| (*spec, TemplateKind::Config))
        .chain(scripts)
        .collect();
    specs.sort_by_key(|(spec, _)| &spec.name);
    let find_template = |spec: &TemplateSpec| {
        let resolved = reader.require_entry(
            api::CONFIG_MAP,
            resolve_namespace(&spec.namespace),
            &spec.template_ref,
        );
        resolved.map_err(|cause| format!("the template of {:?}: {cause}", spec.name))
    };
    let templates = specs
        .iter()
        .map(|(spec, _)| find_template(spec))
        .collect::<Result<Vec<_>, _>>()?;
    let inputs = Arc::new(TemplateInputs::from_component(
        reader, database, component, pod, variables, &templates,
    )?);

    let mut configs = Vec::new();
    for ((spec, kind), template) in specs.into_iter().zip(templates) {
        let mut constraint = None;
        if !spec.constraint_ref.is_empty() {
            let resolved = reader.resolve_spec(
                api::CONFIG_CONSTRAINT,
                &spec.constraint_ref,
                CatalogEntry::get_config_constraint,
            )?;
            warnings.extend(admission::prefix_errors_with_object(
                resolved.object,
                admission::collect_constraint_warnings(&resolved),
            ));
            constraint = Some(resolved.spec.clone());
        }
        let mut base_object = build_base_config_map(database, component, spec, kind);
        workload::add_custom_labels(&mut base_object, "ConfigMap", database, component);
        configs.push(ConfigTemplate {
            spec: spec.clone(),
            constraint,
            is_secret: false,
            is_reloaded: find_reload_command(component, spec).is_some()
                && find_directory_mount(pod, spec).is_some(),
            base_object,
            template: template.clone(),
            inputs: inputs.clone(),
        });
    }
    Ok(configs)
}

fn build_base_config_map(
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
    spec: &TemplateSpec,
    kind: TemplateKind,
) -> Value {
    let name = format!("{}-{}", component.workload_name, spec.name);
    let mut base_object = database.build_base_object(
        "v1",
        "ConfigMap",
        &name,
        database.build_component_labels(component),
    );
    let keys = spec.keys.join(",");
    let mut labels = vec![
        ("config-type", "instance"),
        ("template-name", &spec.template_ref),
    ];
    if kind == TemplateKind::Config {
        labels.extend([
            ("config-spec", &*spec.name),
            ("config-template-name", &spec.template_ref),
        ]);
        labels.extend([
            ("config-constraints-name", &*spec.constraint_ref),
            ("configmap-keys", &keys),
        ]);
    }
    for (key, value) in labels.into_iter().filter(|(_, value)| !value.is_empty()) {
        let map = if is_valid_label_value(value) {
            "labels"
        } else {
            "annotations"
        };
        set_metadata_entry(
            &mut base_object,
            map,
            &format!("config.kubeblocks.io/{key}"),
            value,
        );
    }
    set_metadata_entry(
        &mut base_object,
        "annotations",
        "config.kubeblocks.io/disable-reconfigure",
        "false",
    );
    base_object
}

fn find_reload_command<'a>(
    component: &ResolvedComponent<'a>,
    spec: &TemplateSpec,
) -> Option<&'a [String]> {
    let reload = component
        .definition
        .pennant
        .reload
        .iter()
        .find(|reload| reload.config_spec == spec.name)?;
    Some(&reload.command)
}

/// Finds a mount without `subPath`. The kubelet never updates a `subPath` mount in a running
/// container.
pub(crate) fn find_directory_mount<'a>(
    pod: &'a PodSpec,
    spec: &TemplateSpec,
) -> Option<(&'a Container, &'a VolumeMount)> {
    iter_config_mounts(pod, spec)
        .find(|(_, mount)| mount.sub_path.as_deref().unwrap_or_default().is_empty())
}

pub(crate) fn iter_config_mounts<'a>(
    pod: &'a PodSpec,
    spec: &TemplateSpec,
) -> impl Iterator<Item = (&'a Container, &'a VolumeMount)> {
    let mounts = pod.containers.iter().flat_map(|container| {
        pod::iter_volume_mounts(container).map(move |mount| (container, mount))
    });
    mounts.filter(|(_, mount)| mount.name == spec.volume_name)
}

impl ConfigTemplate {
    pub(crate) fn get_config_map_name(&self) -> &str {
        self.base_object.name()
    }

    /// The name of the ConfigMap of `asEnvFrom` variables.
    pub(crate) fn format_env_from_name(&self) -> String {
        format!("{}-envfrom", self.get_config_map_name())
    }

    fn is_file_constrained(&self, file: &str) -> bool {
        self.spec.keys.is_empty() || self.spec.keys.iter().any(|key| key == file)
    }

    fn get_env_from_constraint(&self) -> Option<&ConfigConstraintSpec> {
        self.constraint
            .as_deref()
            .filter(|_| !self.spec.as_env_from.is_empty())
    }

    /// `connection` is the content of the connection Secret.
    pub(crate) fn render_config_maps(
        &self,
        generated: &GeneratedSecrets,
        connection: Option<&StringMap>,
    ) -> Result<RenderedConfig, String> {
        let mut files = StringMap::new();
        let mut is_secret = false;
        for (name, file) in self.template.get_template_files() {
            let output = file.render_output(
                &self.inputs,
                &format!("{}/{name}", self.get_config_map_name()),
                generated,
                connection,
            )?;
            is_secret |= output.is_secret;
            files.insert(name.clone(), output.text);
        }
        if files.values().map(String::len).sum::<usize>() > MAX_CONFIG_MAP_BYTES {
            return Err(format!(
                "{} renders to more than the ConfigMap size limit of 1 MiB",
                self.template.get_object().to_key()
            ));
        }
        let mut base_object = self.base_object.clone();
        if is_secret {
            set_metadata_entry(&mut base_object, "annotations", labels::SENSITIVE, "true");
        }
        let build_config_map = |name: &str, data: &StringMap| {
            let mut object = base_object.clone();
            object["metadata"]["name"] = name.into();
            if !data.is_empty() {
                object["data"] = json!(data);
            }
            object
        };
        let mut objects = vec![build_config_map(self.get_config_map_name(), &files)];
        if let Some(binary) = self
            .template
            .get_object()
            .get("binaryData")
            .filter(|binary| binary.is_object())
        {
            objects[0]["binaryData"] = binary.clone();
        }
        if let Some(constraint) = self.get_env_from_constraint() {
            let mut variables = StringMap::new();
            for (name, text) in files
                .iter()
                .filter(|(name, _)| self.is_file_constrained(name))
            {
                let parsed = parameters::parse_parameters(&constraint.formatter_config, text);
                variables.extend(parsed.map_err(|cause| {
                    format!("asEnvFrom of {:?}, file {name}: {cause}", self.spec.name)
                })?);
            }
            objects.push(build_config_map(&self.format_env_from_name(), &variables));
        }
        Ok(RenderedConfig { objects, is_secret })
    }

    pub(crate) fn mount_config_map(&self, pod: &mut PodSpec) -> Result<(), String> {
        if self.get_env_from_constraint().is_some() {
            for container in pod::iter_containers_mut(pod)
                .filter(|container| self.spec.as_env_from.contains(&container.name))
            {
                pod::add_env_from(container, &self.format_env_from_name(), None);
            }
        }
        if self.spec.volume_name.is_empty() {
            return Ok(());
        }
        pod::add_config_volume(
            pod,
            &self.spec.volume_name,
            self.get_config_map_name(),
            self.spec.default_mode,
        )
    }

    pub(crate) fn build_reload_spec(
        &self,
        component: &ResolvedComponent,
        pod: &PodSpec,
    ) -> Option<ConfigReloadSpec> {
        let command = find_reload_command(component, &self.spec).filter(|_| !self.is_secret)?;
        let (container, mount) = find_directory_mount(pod, &self.spec)?;
        Some(ConfigReloadSpec {
            config_map: self.get_config_map_name().to_owned(),
            container: container.name.clone(),
            mount_path: mount.mount_path.clone(),
            command: command.to_vec(),
            hash: String::new(),
        })
    }

    /// Returns the earlier occurrences of repeated static parameters in the rendered `config_map`,
    /// which [`Self::extract_static_content`] omits.
    pub(crate) fn extract_replaced_parameters(
        &self,
        config_map: &Value,
    ) -> Vec<parameters::ReplacedParameter> {
        let Some(constraint) = self.constraint.as_ref().filter(|_| self.is_reloaded) else {
            return Vec::new();
        };
        extract_text_data(config_map)
            .iter()
            .filter(|(name, _)| self.is_file_constrained(name))
            .filter_map(|(_, text)| {
                parameters::parse_all_occurrences(&constraint.formatter_config, text).ok()
            })
            .flat_map(|(_, replaced)| replaced)
            .filter(|(key, _)| !constraint.is_dynamic(key))
            .collect()
    }

    /// Returns the content of the rendered `config_map` that the server reads only at startup, so
    /// that changing it requires a restart.
    pub(crate) fn extract_static_content(&self, config_map: &Value) -> Value {
        let extract_static_file = |(name, text): (String, String)| {
            let constraint = self
                .constraint
                .as_ref()
                .filter(|_| self.is_reloaded && self.is_file_constrained(&name));
            let parameters = constraint.and_then(|constraint| {
                let mut parameters =
                    parameters::parse_parameters(&constraint.formatter_config, &text).ok()?;
                parameters.retain(|parameter, _| !constraint.is_dynamic(parameter));
                Some(json!(parameters))
            });
            (name, parameters.unwrap_or(Value::String(text)))
        };
        json!([
            extract_text_data(config_map)
                .into_iter()
                .map(extract_static_file)
                .collect::<Value>(),
            config_map["binaryData"]
        ])
    }
}
