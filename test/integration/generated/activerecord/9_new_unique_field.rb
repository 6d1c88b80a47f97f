class NewUniqueField < ActiveRecord::Migration[6.1]
  def change
    add_column :orders, :serial, :string
    add_index :orders, :serial, unique: true
  end
end
