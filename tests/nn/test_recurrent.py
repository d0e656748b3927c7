import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from pipeline.nn.recurrent import BiLSTM


def test_matches_torchs_lstm_on_packed_sequences():
    torch.manual_seed(0)
    ours, theirs = BiLSTM(3, 4, layers=2), nn.LSTM(3, 4, num_layers=2, bidirectional=True, batch_first=True)
    renamed = {}
    for name, weight in ours.named_parameters():
        direction, layer, kind = name.split(".")
        renamed[f"{kind}_l{layer}" + "_reverse" * (direction == "backwards")] = weight
    theirs.load_state_dict(renamed)
    x, lengths = torch.randn(3, 7, 3), torch.tensor([4, 7, 1])
    mask = torch.arange(7) < lengths[:, None]
    packed = theirs(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[0]
    torch.testing.assert_close(ours(x, mask)[mask], pad_packed_sequence(packed, batch_first=True)[0][mask])
