class ReplacedIndex < ActiveRecord::Migration[6.1]
  def change
    remove_index :orders, :note
    add_index :orders, [:note, :code]
  end
end
