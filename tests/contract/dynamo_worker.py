"""Dynamo's own SGLang worker. It pins an older SGLang, and needs one class put back where that had it."""

if __name__ == "__main__":
    from dynamo.sglang.main import main
    from sglang.srt.managers import req_types, schedule_batch

    schedule_batch.MultimodalProcessorOutput = req_types.MultimodalProcessorOutput
    main()
