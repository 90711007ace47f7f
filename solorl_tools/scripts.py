"""What the tools know of the scripts. It is written out here, because importing a script would load torch."""

SCRIPTS = ("bc_transformer", "c51_bsuite", "dreamer", "genrl", "pearl", "rad_sac", "skewfit", "extras.c51_sweep")
RELEASED = {"2110eec", "eb24f67", "39ed4e5", "42a0007", "d89da01", "f33ce25", "00b0fe3"}  # SHA-256 of 7b2c847's scripts
SCORE = "eval/episodic_return"
EXTRAS = ("glimpse_lstm", "naf", "svi_classifier")
SCORES = {SCORE, "eval/accuracy"}  # every evaluation has one of these
CURVES = {  # the tags that are kept from every evaluation, and plotted; for other scripts, the score
    "bc_transformer": ("eval/normalized_distance", "eval_new_body/normalized_distance"),
    "genrl": ("eval/normalized_return",),
    "skewfit": ("eval/final_distance", "coverage/entropy"),
    "glimpse_lstm": ("eval/accuracy",),
    "svi_classifier": ("eval/accuracy", "eval/loss"),
}
STEPS_ARE_UPDATES = {"bc_transformer", "genrl", "glimpse_lstm", "svi_classifier"}
NOT_A_VARIANT = {"env_id", "seed", "total_timesteps", "exp_name", "eval_every", "log_every", "save_episodes"}
# The settings that any script lets a resumed run change. A test holds this to the scripts' own sets.
MAY_CHANGE = {"run_dir", "work_dir", "eval_only", "snapshot", "device", "threads", "compile", "capture_video"}
MAY_CHANGE |= {"track", "wandb_project_name", "wandb_entity", "checkpoint_seconds", "keep_every"}
MAY_CHANGE |= {"replay_device", "cache_dir", "export_buffers", "target_return", "stop_after"}
