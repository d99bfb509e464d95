//! KubeBlocks' config-manager sidecar and its tools, rendered only if the user supplies the image.

use k8s_openapi::api::core::v1::{Container, EnvVar, PodSpec, SecurityContext, VolumeMount};
use serde_json::{Value, json};

use super::catalog::{TrackingReader, extract_text_data};
use super::component::{ResolvedComponent, ResolvedDatabase};
use super::config::{self, ConfigTemplate};
use super::definition::{ConfigConstraintSpec, resolve_namespace};
use super::spec::StringMap;
use super::{labels, pod};
use crate::api::object::ObjectExt;
use crate::{api, manifest};

const SETTINGS_VOLUME: &str = "config-manager-config";
const SETTINGS_DIRECTORY: &str = "/opt/config-manager";
const SETTINGS_FILE: &str = "config-manager.yaml";
const TOOLS_VOLUME: &str = "kb-tools";
const SIGNAL_TRIGGER: &str = "unixSignalTrigger";
const TEMPLATE_SCRIPT_TRIGGER: &str = "tplScriptTrigger";
/// Each `reloadOptions` key, and its `reloadType` in the sidecar's settings.
const TRIGGERS: [(&str, &str); 3] = [
    (SIGNAL_TRIGGER, "signal"),
    ("shellTrigger", "exec"),
    (TEMPLATE_SCRIPT_TRIGGER, "tpl"),
];

/// A config spec that the sidecar reloads.
struct WatchedConfig<'a> {
    config: &'a ConfigTemplate,
    constraint: &'a ConfigConstraintSpec,
    /// The key in `reloadOptions`.
    trigger: &'static str,
    /// The trigger's name in the sidecar's settings.
    reload_type: &'static str,
    mount: VolumeMount,
    /// The image of the first container that mounts the config.
    image: Option<String>,
}

impl<'a> WatchedConfig<'a> {
    fn new(config: &'a ConfigTemplate, pod: &PodSpec) -> Option<Self> {
        let constraint = config.constraint.as_deref()?;
        let (trigger, reload_type) = TRIGGERS
            .into_iter()
            .find(|(key, _)| constraint.reload_options[key].is_object())?;
        let find_any_mount = || {
            config::iter_config_mounts(pod, &config.spec)
                .next()
                .filter(|_| trigger == TEMPLATE_SCRIPT_TRIGGER)
        };
        let (container, mount) =
            config::find_directory_mount(pod, &config.spec).or_else(find_any_mount)?;
        Some(Self {
            config,
            constraint,
            trigger,
            reload_type,
            mount: mount.clone(),
            image: container.image.clone(),
        })
    }

    fn format_script_directory(&self) -> String {
        format!("/opt/kb-tools/reload/{}", self.config.spec.name)
    }

    /// Returns the namespace and name of the ConfigMap that contains the reload scripts.
    fn find_script_config_map(&self) -> Option<(&'a str, &'a str)> {
        let trigger = &self.constraint.reload_options[TEMPLATE_SCRIPT_TRIGGER];
        let trigger_config_map = trigger["scriptConfigMapRef"]
            .as_str()
            .map(|name| (trigger["namespace"].as_str().unwrap_or(""), name));
        trigger_config_map.or_else(|| {
            self.constraint
                .script_configs
                .first()
                .map(|script| (&*script.namespace, &*script.script_config_map_ref))
        })
    }
}

/// Adds the sidecar's containers and volumes to `pod`, and returns the ConfigMaps that they mount.
pub(crate) fn add_config_manager(
    reader: &TrackingReader,
    pod: &mut PodSpec,
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
    configs: &mut [ConfigTemplate],
) -> Result<Vec<Value>, String> {
    let Some(image) = database
        .object
        .get_annotation(labels::CONFIG_MANAGER_IMAGE)
        .filter(|image| !image.is_empty())
    else {
        return Ok(Vec::new());
    };
    for config in configs.iter_mut() {
        config.is_reloaded |= WatchedConfig::new(config, pod).is_some();
    }
    let watched: Vec<_> = configs
        .iter()
        .filter_map(|config| WatchedConfig::new(config, pod))
        .collect();
    if watched.is_empty() {
        return Ok(Vec::new());
    }
    let build_config_map = |name: &str, data: StringMap| {
        let mut object =
            database.build_base_object("v1", "ConfigMap", name, database.build_base_labels());
        object["data"] = json!(data);
        object
    };

    let mut mounts: Vec<_> = watched
        .iter()
        .map(|watched_config| watched_config.mount.clone())
        .collect();
    let mut objects = Vec::new();
    let mut script_directories = Vec::new();
    for watched_config in &watched {
        let Some((namespace, source)) = watched_config.find_script_config_map() else {
            continue;
        };
        let scripts = extract_text_data(
            reader
                .require_entry(api::CONFIG_MAP, resolve_namespace(namespace), source)?
                .get_object(),
        );
        let name = format!("sidecar-{source}-{}", database.name);
        let volume = format!("cm-script-{}", watched_config.config.spec.name);
        pod::add_config_volume(pod, &volume, &name, Some(0o755))?;
        mounts.push(pod::build_volume_mount(
            &volume,
            &watched_config.format_script_directory(),
        ));
        script_directories.push(watched_config.format_script_directory());
        objects.push(build_config_map(&name, scripts));
    }
    let name = format!("sidecar-{}-{SETTINGS_VOLUME}", component.workload_name);
    pod::add_config_volume(pod, SETTINGS_VOLUME, &name, None)?;
    mounts.push(pod::build_volume_mount(SETTINGS_VOLUME, SETTINGS_DIRECTORY));
    let settings = manifest::to_yaml(&watched.iter().map(build_reload_settings).collect());
    objects.push(build_config_map(
        &name,
        StringMap::from([(SETTINGS_FILE.to_owned(), settings)]),
    ));
    if let Some(tools) = watched
        .iter()
        .find_map(|watched_config| watched_config.constraint.tools_image_spec.as_ref())
    {
        let tools_mount = pod::build_volume_mount(TOOLS_VOLUME, &tools.mount_point);
        if let Some(main_container) = pod.containers.first_mut() {
            main_container
                .volume_mounts
                .get_or_insert_default()
                .push(tools_mount.clone());
        }
        mounts.push(tools_mount);
    }

    let build_container =
        |name: &str, image: Option<String>, command: Vec<String>, env: Vec<EnvVar>| {
            let mut container = Container {
                name: name.to_owned(),
                image,
                image_pull_policy: Some("IfNotPresent".into()),
                command: Some(command),
                env: Some(env),
                volume_mounts: Some(mounts.clone()),
                ..Default::default()
            };
            pod::inject_component_env(&mut container, database, component);
            container
        };
    for watched_config in &watched {
        for tool in watched_config
            .constraint
            .tools_image_spec
            .iter()
            .flat_map(|tools| &tools.tool_configs)
        {
            let image = match &*tool.image {
                "" => watched_config.image.clone(),
                tool_image => Some(tool_image.replace("$(KUBEBLOCKS_TOOLS_IMAGE)", image)),
            };
            let env = vec![pod::build_literal_env(
                "TOOLS_SCRIPTS_PATH",
                &watched_config.format_script_directory(),
            )];
            let init_containers = pod.init_containers.get_or_insert_default();
            if init_containers
                .iter()
                .all(|container| container.name != tool.name)
            {
                init_containers.push(build_container(
                    &tool.name,
                    image,
                    tool.command.clone(),
                    env,
                ));
            }
        }
    }
    let env = build_manager_env(database, component, &script_directories.join(":"));
    let mut manager = build_container(
        "config-manager",
        Some(image.to_owned()),
        vec!["env".into()],
        env,
    );
    manager.args = Some(build_manager_args(&watched));
    if watched
        .iter()
        .any(|watched_config| watched_config.trigger == SIGNAL_TRIGGER)
    {
        pod.share_process_namespace = Some(true);
        manager.security_context = Some(SecurityContext {
            run_as_user: Some(0),
            ..Default::default()
        });
    }
    pod.containers.push(manager);
    Ok(objects)
}

fn build_reload_settings(watched: &WatchedConfig) -> Value {
    let mut settings = watched.constraint.reload_options.clone();
    settings["reloadType"] = json!(watched.reload_type);
    settings["configSpec"] = json!(watched.config.spec);
    settings["formatterConfig"] = json!(watched.constraint.formatter_config);
    settings["mountPoint"] = json!(watched.mount.mount_path);
    settings
}

fn build_manager_args(watched: &[WatchedConfig]) -> Vec<String> {
    let path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:$(TOOLS_PATH)";
    let settings = format!("{SETTINGS_DIRECTORY}/{SETTINGS_FILE}");
    let mut arguments = vec![path, "/bin/reloader", "--log-level", "info"];
    arguments.extend(
        watched
            .iter()
            .flat_map(|watched_config| ["--volume-dir", &watched_config.mount.mount_path]),
    );
    arguments.extend([
        "--operator-update-enable",
        "--tcp",
        "9901",
        "--config",
        &settings,
    ]);
    arguments.into_iter().map(str::to_owned).collect()
}

fn build_manager_env(
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
    tools_path: &str,
) -> Vec<EnvVar> {
    let engine = &component.definition.character_type;
    let mut env = vec![pod::build_field_ref_env(
        "CONFIG_MANAGER_POD_IP",
        "status.podIP",
    )];
    env.extend((!engine.is_empty()).then(|| pod::build_literal_env("DB_TYPE", engine)));
    if engine == "mysql" {
        env.push(pod::build_secret_ref_env(
            "MYSQL_USER",
            &database.format_credential_name(),
            "username",
        ));
        env.push(pod::build_secret_ref_env(
            "MYSQL_PASSWORD",
            &database.format_credential_name(),
            "password",
        ));
        env.push(pod::build_literal_env(
            "DATA_SOURCE_NAME",
            "$(MYSQL_USER):$(MYSQL_PASSWORD)@(localhost:3306)/",
        ));
    }
    env.push(pod::build_literal_env("TOOLS_PATH", tools_path));
    env
}
