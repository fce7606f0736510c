"""Dynamo's own SGLang worker. It pins an older SGLang, and needs two names put back where that had them."""

if __name__ == "__main__":
    from dynamo.sglang.main import main
    from sglang.srt.managers import req_types, schedule_batch
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

    schedule_batch.MultimodalProcessorOutput = req_types.MultimodalProcessorOutput
    TokenizerManager.context_len = property(lambda manager: manager.model_config.context_len)
    main()
