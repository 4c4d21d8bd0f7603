import gguf


def text_model(path, width=160, tokens=("<img>", "</img>"), deepstack=0, filler=10):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_embedding_length(width)
    writer.add_uint32("llama.n_deepstack_layers", deepstack)
    writer.add_token_list([*(f"word{index}" for index in range(filler)), *tokens])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path
